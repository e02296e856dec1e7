"""Noticing pairs that are out of order, by their lengths: a long source has a long translation.

All lengths are [lines] arrays, in any unit for each side. A length of 0 is a blank line, which
shows nothing.
"""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairseq_ext.errors import InputError
from fairseq_ext.files.display import name_lines

logger = logging.getLogger(__name__)

_FEWEST_JUDGED = 20
"""Fewer lines than this show nothing."""

# For finding shifts.
_FARTHEST_SHIFT = 10
_FULL_MISFIT_DEVIATIONS = 1.2
"""A line misfits fully if its log lengths differ by so many standard deviations of the sources'."""
_LEAST_FULL_MISFIT = 0.1
_COST_OF_A_LINE = 0.08
"""What each line takes from the evidence for a shift, so that chance does not add up."""
_NEEDED_EVIDENCE = 6
_NEEDED_GAIN = 0.2
"""By how much a shift must raise the correlation."""
_NEEDED_DEVIATIONS = 6.5
"""Chance correlates lengths so well less than once in ten billion tries."""
_HIGHEST_CORRELATION = 0.99
"""Fisher's z is infinite at 1."""
_LONGEST_SLIP = 100
"""A corpus may have shifted stretches that are shorter than this."""
_MOST_SLIPPED_SHARE = 0.05

# For finding stretches whose lengths follow no source.
_USUAL_CORRELATION = 0.8
_WEAKEST_CORRELATION = 0.5
"""Where less is expected, a stretch shows nothing."""
_NO_CORRELATION = 0.3
_OUTPUT_STRETCH = 200
_CORPUS_STRETCH = 500
_LEAST_SPREAD = 0.3
_LEAST_SHARE_OF_SPREAD = 0.8
"""The share of the whole text's spread that a stretch must have, to be judged."""
_SUMMARY_RATIO = 5
"""Targets that are so many times shorter than their sources are summaries."""

_REMEDY = "give one translation for each source, in order"
_REMEDY_OR_FLAG = f"{_REMEDY}, or --trust-order if the pairs are right"


class Shift(NamedTuple):
    """A stretch in which each translation belongs to another line's source."""

    lines: range
    offset: int
    """The translation in line n belongs to the source in line n + offset."""
    evidence: float
    """The sum of its lines' evidence."""


class _Stretch(NamedTuple):
    """Neighbouring lines that have text on both sides."""

    lines: np.ndarray
    is_varied: bool
    """Whether their lengths vary enough to be judged."""

    @property
    def extent(self) -> range:
        return range(self.lines[0], self.lines[-1] + 1)


def check_corpus_order(
    sources: np.ndarray, targets: np.ndarray, place: object, only_shifts: bool = False
) -> None:
    """Refuse a parallel corpus with a long stretch out of order, and warn of short slips.

    `only_shifts` lets through targets whose lengths follow no sources at all.
    """
    shifts = find_shifts(sources, targets)
    long_shifts = [shift for shift in shifts if len(shift.lines) >= _LONGEST_SLIP]
    if long_shifts:
        raise _shift_error(place, long_shifts[0])
    slipped = sum(len(shift.lines) for shift in shifts)
    if slipped > _MOST_SLIPPED_SHARE * len(sources):
        raise _shift_error(place, shifts[0])
    if not only_shifts:
        _check_lengths_are_related(sources, targets, place)
    if shifts:
        logger.warning(
            "%s seems to be a line or more out for about %d pairs in all, starting near %s",
            place,
            slipped,
            name_lines([shift.lines.start + 1 for shift in shifts]),
        )


def _check_lengths_are_related(sources: np.ndarray, targets: np.ndarray, place: object) -> None:
    """Refuse a corpus with a long stretch whose lengths have nothing to do with each other."""
    if sources.sum() > _SUMMARY_RATIO * targets.sum():  # A summary need not follow its source.
        return
    for stretch in _cut_into_stretches(sources, targets, _CORPUS_STRETCH):
        if not stretch.is_varied or len(stretch.lines) < _LONGEST_SLIP:
            continue
        correlation = _rank_correlation(sources[stretch.lines], targets[stretch.lines])
        if abs(correlation) < _NO_CORRELATION:
            raise _disorder_error(place, stretch.extent)


def check_no_shift(sources: np.ndarray, translations: np.ndarray, place: object) -> None:
    """Refuse a system's output with any shifted stretch. Otherwise it may be as bad as it likes."""
    shifts = find_shifts(sources, translations)
    if shifts:
        raise _shift_error(place, shifts[0], _REMEDY)


def check_output_order(
    sources: np.ndarray, translations: np.ndarray, references: np.ndarray | None, place: object
) -> None:
    """Refuse a teacher's output with any stretch out of order. Unlike a corpus, it has no slips.

    Its lengths must follow the sources' half as well as the references' do. In text that is sorted
    by length, for one, those show that a stretch has too little spread to tell.
    """
    shifts = find_shifts(sources, translations)
    if shifts:
        raise _shift_error(place, shifts[0])
    for stretch in _cut_into_stretches(sources, translations, _OUTPUT_STRETCH):
        lines = stretch.lines
        if references is not None:
            expected = _rank_correlation(sources[lines], references[lines])
        elif stretch.is_varied:
            expected = _USUAL_CORRELATION
        else:
            continue
        found = _rank_correlation(sources[lines], translations[lines])
        if expected > _WEAKEST_CORRELATION and found < expected / 2:
            raise _disorder_error(place, stretch.extent)


def _shift_error(place: object, shift: Shift, remedy: str = _REMEDY_OR_FLAG) -> InputError:
    distance = "a line is" if abs(shift.offset) == 1 else f"{abs(shift.offset)} lines are"
    start = shift.lines.start + 1
    change = "lacks" if shift.offset > 0 else "has gained"
    return InputError(
        f"{_name_stretch(shift.lines, place)}, the lengths follow those of neighbouring sources, "
        f"so {distance} out: the target side {change} text near line {start}; {remedy}"
    )


def _disorder_error(place: object, lines: range) -> InputError:
    return InputError(
        f"{_name_stretch(lines, place)}, the lengths do not follow those of the sources; "
        f"{_REMEDY_OR_FLAG}"
    )


def _name_stretch(lines: range, place: object) -> str:
    return f"in lines {lines.start + 1} to {lines.stop} of {place}"


def find_shifts(sources: np.ndarray, targets: np.ndarray) -> list[Shift]:
    """Find the stretches whose targets fit the sources of nearby lines better than their own.

    Each line gives evidence between -1 and 1 for each offset. Where that adds up, a rank
    correlation must confirm it.
    """
    is_filled = (sources > 0) & (targets > 0)
    if is_filled.sum() < _FEWEST_JUDGED:
        return []
    log_sources = np.log1p(sources, dtype=np.float32)
    # What each target's length says of its source's, once the two sides have the same median.
    predicted = np.log1p(targets, dtype=np.float32)
    predicted += np.median(log_sources[is_filled]) - np.median(predicted[is_filled])
    full_misfit = max(_FULL_MISFIT_DEVIATIONS * log_sources[is_filled].std(), _LEAST_FULL_MISFIT)

    def misfit(offset: int) -> np.ndarray:
        """Say how badly each target fits the source that is `offset` lines on, from 0 to 1."""
        error = abs(predicted - np.roll(log_sources, -offset))
        return np.minimum(error / full_misfit, 1)

    own_misfit = misfit(0)
    shifts = []
    for offset in range(-_FARTHEST_SHIFT, _FARTHEST_SHIFT + 1):
        evidence = np.where(is_filled, own_misfit - misfit(offset) - _COST_OF_A_LINE, 0)
        for lines in _rising_stretches(evidence):
            shift = Shift(lines, offset, evidence[lines.start : lines.stop].sum())
            if _is_confirmed(shift, sources, targets):
                shifts.append(shift)
    return _without_overlaps(shifts, len(sources))


def _rising_stretches(evidence: np.ndarray) -> Iterator[range]:
    """Yield each stretch over which the running sum rises by the needed evidence.

    Only the parts between two new lows of the sum can hold one, and few rise far enough.
    """
    running_sum = np.concatenate([[0], np.cumsum(evidence, dtype=np.float64)])
    above_lowest = running_sum - np.minimum.accumulate(running_sum)
    part_starts = np.flatnonzero(above_lowest == 0)
    part_ends = np.append(part_starts[1:], len(evidence))
    part_peaks = np.maximum.reduceat(above_lowest, part_starts)
    for part in np.flatnonzero(part_peaks >= _NEEDED_EVIDENCE):
        start = int(part_starts[part])
        yield from _split_at_falls(evidence[start : part_ends[part]].tolist(), start)


def _split_at_falls(evidence: list[float], first_line: int) -> Iterator[range]:
    """Yield the rises of the running sum. One ends where the sum falls by the needed evidence."""
    start = first_line
    stop = first_line
    current = 0.0
    best = 0.0
    steps = [*evidence, -math.inf]  # The last fall ends a rise that is still open.
    for line, step in enumerate(steps, first_line):
        current += step
        if current > best:
            best = current
            stop = line + 1
        elif current <= max(best - _NEEDED_EVIDENCE, 0):
            if best >= _NEEDED_EVIDENCE:
                yield range(start, stop)
            start = line + 1
            current = 0.0
            best = 0.0


def _is_confirmed(shift: Shift, sources: np.ndarray, targets: np.ndarray) -> bool:
    """Whether the lengths correlate beyond chance at this offset, and far less at two others.

    In text that is sorted by the sum of both lengths, the neighbours on both sides fit better than
    a line's own source.
    """
    lines = np.arange(shift.lines.start, shift.lines.stop)
    lines = lines[targets[lines] > 0]
    if len(lines) < _FEWEST_JUDGED:
        return False

    def correlation(offset: int) -> float:
        shifted_sources = sources.take(lines + offset, mode="wrap")
        return _rank_correlation(shifted_sources, targets[lines])

    shifted = correlation(shift.offset)
    # Without any correlation, Fisher's z has a standard deviation of 1 / sqrt(n - 3).
    fisher_z = math.atanh(np.clip(shifted, 0, _HIGHEST_CORRELATION))
    deviations = fisher_z * math.sqrt(len(lines) - 3)
    if deviations < _NEEDED_DEVIATIONS:
        return False
    best_other = max(correlation(0), correlation(-shift.offset))
    return shifted > best_other + _NEEDED_GAIN


def _without_overlaps(shifts: list[Shift], line_count: int) -> list[Shift]:
    """Keep the shift with the most evidence wherever several explain mostly the same lines."""
    is_explained = np.zeros(line_count, bool)
    kept = []
    for shift in sorted(shifts, key=lambda shift: shift.evidence, reverse=True):
        lines = slice(shift.lines.start, shift.lines.stop)
        is_mostly_new = is_explained[lines].mean() < 0.5
        if is_mostly_new:
            is_explained[lines] = True
            kept.append(shift)
    return sorted(kept, key=lambda shift: shift.lines.start)


def _cut_into_stretches(sources: np.ndarray, targets: np.ndarray, size: int) -> Iterator[_Stretch]:
    """Yield the lines that have text on both sides, about `size` at a time.

    In a corpus that is sorted by any length, the sources of a stretch vary far less than those of
    the whole, and so do the ratios of the two sides. Such a stretch is not varied enough to judge.
    """
    filled = np.flatnonzero((sources > 0) & (targets > 0))
    if len(filled) < _FEWEST_JUDGED:
        return
    least_spread = max(_LEAST_SHARE_OF_SPREAD * _spread(sources[filled]), _LEAST_SPREAD)
    stretch_count = max(len(filled) // size, 1)
    for lines in np.array_split(filled, stretch_count):
        ratios = targets[lines] / sources[lines]
        spread = min(_spread(sources[lines]), _spread(ratios))
        yield _Stretch(lines, is_varied=spread > least_spread)


def _spread(values: np.ndarray) -> float:
    """Compute the logarithm of the ratio between the upper and the lower quartile."""
    ordered = np.sort(values)
    quarter = len(ordered) // 4
    return math.log(ordered[-1 - quarter] / ordered[quarter])


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Compute Spearman's correlation, which a few outputs that loop cannot upset.

    It is 0 if a side is constant.
    """
    first_ranks = _centred_ranks(first)
    second_ranks = _centred_ranks(second)
    norms = np.linalg.norm(first_ranks) * np.linalg.norm(second_ranks)
    return float(first_ranks @ second_ranks / max(norms, 1))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Count for each value the smaller ones, less the larger ones."""
    ordered = np.sort(values)
    smaller = np.searchsorted(ordered, values, side="left")
    larger = len(values) - np.searchsorted(ordered, values, side="right")
    return (smaller - larger).astype(np.float64)
