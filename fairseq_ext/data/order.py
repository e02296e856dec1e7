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
from fairseq_ext.files.text import name_lines

logger = logging.getLogger(__name__)

_FEWEST_JUDGED = 20
_FARTHEST_SHIFT = 10
_COST_OF_A_LINE = 0.08
"""What each line takes from the evidence for a shift, so that chance does not add up."""
_NEEDED_EVIDENCE = 6
_NEEDED_GAIN = 0.2
_NEEDED_DEVIATIONS = 6.5
"""Chance correlates lengths so well less than once in ten billion tries."""
_LONGEST_SLIP = 100
_MOST_SLIPPED_SHARE = 0.05

_USUAL_CORRELATION = 0.8
_WEAKEST_CORRELATION = 0.5
_NO_CORRELATION = 0.3
_OUTPUT_STRETCH = 200
_CORPUS_STRETCH = 500
_LEAST_SPREAD = 0.3
_SUMMARY_RATIO = 5

_REMEDY = "give one translation for each source, in order"
_REMEDY_OR_FLAG = f"{_REMEDY}, or --trust-order if the pairs are right"


class Shift(NamedTuple):
    """A stretch in which each translation belongs to another line's source."""

    lines: range
    offset: int
    """The translation in line n belongs to the source in line n + offset."""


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
    if not only_shifts and (lines := _first_unrelated(sources, targets)):
        raise _disorder_error(place, lines)
    if shifts:
        starts = name_lines([shift.lines.start + 1 for shift in shifts])
        message = "%s seems to be a line or more out for about %d pairs in all, starting near %s"
        logger.warning(message, place, slipped, starts)


def check_no_shift(sources: np.ndarray, translations: np.ndarray, place: object) -> None:
    """Refuse a system's output with any shifted stretch. Otherwise it may be as bad as it likes."""
    if shifts := find_shifts(sources, translations):
        raise _shift_error(place, shifts[0], _REMEDY)


def check_output_order(
    sources: np.ndarray, translations: np.ndarray, references: np.ndarray | None, place: object
) -> None:
    """Refuse a teacher's output with any stretch out of order. Unlike a corpus, it has no slips.

    Its lengths must follow the sources' half as well as the references' do. In text that is sorted
    by length, for one, those show that a stretch has too little spread to tell.
    """
    if shifts := find_shifts(sources, translations):
        raise _shift_error(place, shifts[0])
    for lines, is_varied in _stretches(sources, translations, _OUTPUT_STRETCH):
        if references is not None:
            expected = _rank_correlation(sources[lines], references[lines])
        elif is_varied:
            expected = _USUAL_CORRELATION
        else:
            continue
        found = _rank_correlation(sources[lines], translations[lines])
        if expected > _WEAKEST_CORRELATION and found < expected / 2:
            raise _disorder_error(place, range(lines[0], lines[-1] + 1))


def _shift_error(place: object, shift: Shift, remedy: str = _REMEDY_OR_FLAG) -> InputError:
    distance = "a line is" if abs(shift.offset) == 1 else f"{abs(shift.offset)} lines are"
    start = shift.lines.start + 1
    side = "lacks" if shift.offset > 0 else "has gained"
    return InputError(
        f"{_name_stretch(shift.lines, place)}, the lengths follow those of neighbouring sources, "
        f"so {distance} out: the target side {side} text near line {start}; {remedy}"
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
    given = np.log1p(sources, dtype=np.float32)
    expected = np.log1p(targets, dtype=np.float32)
    expected += np.median(given[is_filled]) - np.median(expected[is_filled])
    scale = max(1.2 * given[is_filled].std(), 0.1)

    def misfit(offset: int) -> np.ndarray:
        return np.minimum(abs(expected - np.roll(given, -offset)) / scale, 1)

    own_misfit = misfit(0)
    shifts = []
    for offset in range(-_FARTHEST_SHIFT, _FARTHEST_SHIFT + 1):
        evidence = np.where(is_filled, own_misfit - misfit(offset) - _COST_OF_A_LINE, 0)
        for lines in _rising_stretches(evidence):
            shift = Shift(lines, offset)
            if _is_confirmed(shift, sources, targets):
                shifts.append((evidence[lines.start : lines.stop].sum(), shift))
    return _without_overlaps(shifts, len(sources))


def _rising_stretches(evidence: np.ndarray) -> Iterator[range]:
    """Yield each stretch over which the running sum rises by the needed evidence.

    Only the parts between two new lows of the sum can hold one, and few rise far enough.
    """
    total = np.concatenate([[0], np.cumsum(evidence, dtype=np.float64)])
    rise = total - np.minimum.accumulate(total)
    (lows,) = np.nonzero(rise == 0)
    ends = np.append(lows[1:], len(evidence))
    is_high = np.maximum.reduceat(rise, lows) >= _NEEDED_EVIDENCE
    for low, end in zip(lows[is_high].tolist(), ends[is_high].tolist(), strict=True):
        yield from _split_at_falls(evidence[low:end].tolist(), low)


def _split_at_falls(evidence: list[float], first_line: int) -> Iterator[range]:
    """Yield the rises of the running sum. One ends where the sum falls by the needed evidence."""
    start = first_line
    stop = first_line
    current = 0.0
    best = 0.0
    for line, step in enumerate([*evidence, -math.inf], first_line):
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
        return _rank_correlation(sources.take(lines + offset, mode="wrap"), targets[lines])

    shifted = correlation(shift.offset)
    deviations = math.atanh(np.clip(shifted, 0, 0.99)) * math.sqrt(len(lines) - 3)  # Fisher's z.
    if deviations < _NEEDED_DEVIATIONS:
        return False
    return shifted > max(correlation(0), correlation(-shift.offset)) + _NEEDED_GAIN


def _without_overlaps(weighted: list[tuple[float, Shift]], count: int) -> list[Shift]:
    """Keep the shift with the most evidence wherever several explain mostly the same lines."""
    is_explained = np.zeros(count, bool)
    kept = []
    for _, shift in sorted(weighted, key=lambda item: -item[0]):
        lines = slice(shift.lines.start, shift.lines.stop)
        if is_explained[lines].mean() < 0.5:
            is_explained[lines] = True
            kept.append(shift)
    return sorted(kept, key=lambda shift: shift.lines.start)


def _first_unrelated(sources: np.ndarray, targets: np.ndarray) -> range | None:
    """Find the first long stretch whose lengths have nothing to do with each other."""
    if sources.sum() > _SUMMARY_RATIO * targets.sum():  # A summary need not follow its source.
        return None
    for lines, is_varied in _stretches(sources, targets, _CORPUS_STRETCH):
        can_tell = is_varied and len(lines) >= _LONGEST_SLIP
        if can_tell and abs(_rank_correlation(sources[lines], targets[lines])) < _NO_CORRELATION:
            return range(lines[0], lines[-1] + 1)
    return None


def _stretches(
    sources: np.ndarray, targets: np.ndarray, size: int
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield about `size` filled lines at a time, and whether their sources vary enough to judge.

    In a corpus that is sorted by any length, the sources of a stretch vary far less than those of
    the whole, and so do the ratios of the two sides.
    """
    (filled,) = np.nonzero((sources > 0) & (targets > 0))
    if len(filled) < _FEWEST_JUDGED:
        return
    least_spread = max(0.8 * _spread(sources[filled]), _LEAST_SPREAD)
    for lines in np.array_split(filled, max(len(filled) // size, 1)):
        ratios = targets[lines] / sources[lines]
        yield lines, min(_spread(sources[lines]), _spread(ratios)) > least_spread


def _spread(values: np.ndarray) -> float:
    """The logarithm of the ratio between the upper and the lower quartile."""
    ordered = np.sort(values)
    quarter = len(ordered) // 4
    return math.log(ordered[-1 - quarter] / ordered[quarter])


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's, which a few outputs that loop cannot upset. It is 0 if a side is constant."""
    one = _centred_ranks(first)
    other = _centred_ranks(second)
    return float(one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), 1))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """For each value, the number of smaller ones less the number of larger ones."""
    ordered = np.sort(values)
    smaller = np.searchsorted(ordered, values, side="left")
    larger = len(values) - np.searchsorted(ordered, values, side="right")
    return (smaller - larger).astype(np.float64)
