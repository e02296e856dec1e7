"""Means and counts with intervals, and a paired test between two means."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
SWAPS = 10_000
_AT_ONCE = 50
_DEVIATIONS = 1.96  # So many on each side hold 95% of a normal distribution.


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None
    """95%, over other samples of as many segments."""
    segments: np.ndarray | None = None
    """[2, segments] each one's sum and count."""


Figures = dict[str, Estimate]


def mean(
    sums: ArrayLike, counts: ArrayLike, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Estimate:
    """`transform` of the ratio of the totals, from each segment's sum and count."""
    segments = np.array([sums, counts], dtype=np.float64)  # [2, segments]
    size = segments.shape[1]
    generator = np.random.default_rng(0)
    draws = (generator.integers(size, size=(_AT_ONCE, size)) for _ in range(RESAMPLES // _AT_ONCE))
    resampled = (segments[:, draw].sum(axis=2) for draw in draws)
    totals = np.column_stack([segments.sum(axis=1), *resampled])  # [2, 1 + RESAMPLES]
    totals = totals[:, totals[1] > 0]
    ratios = transform(totals[0] / totals[1])
    if size < 2:  # Resampling one segment would give an interval of no width.
        return Estimate(float(ratios[0]), None, segments)
    low, high = np.percentile(ratios[1:], [2.5, 97.5])
    return Estimate(float(ratios[0]), (float(low), float(high)), segments)


def distinct(segments: Iterable[Iterable[Hashable]]) -> Estimate:
    """Count the distinct values of all segments, with an interval from the jackknife.

    Resampling would not do, since a segment that is drawn twice adds no value. The jackknife's
    variance is on average no less than the true one (Efron and Stein, 1981).
    """
    sets = [set(segment) for segment in segments]
    holders = Counter(value for values in sets for value in values)
    count = len(holders)
    if len(sets) < 2:
        return Estimate(count)
    lost_without = [sum(holders[value] == 1 for value in values) for values in sets]
    variance = (len(sets) - 1) * np.var(lost_without)
    margin = _DEVIATIONS * float(np.sqrt(variance))
    return Estimate(count, (max(count - margin, 0.0), count + margin))


def paired_p(first: Estimate, second: Estimate) -> float | None:
    """How often two means differ as much when their segments are swapped at random, pair by pair.

    None unless both are means over the same segments.
    """
    if first.segments is None or second.segments is None:
        return None
    if first.segments.shape != second.segments.shape:
        return None
    change = second.segments - first.segments
    generator = np.random.default_rng(0)
    change = change[:, change.any(axis=0)]  # [2, segments that differ]
    masks = (generator.random((change.shape[1], _AT_ONCE)) < 0.5 for _ in range(SWAPS // _AT_ONCE))
    moved = np.column_stack([np.zeros(2), *(change @ mask for mask in masks)])  # [2, 1 + SWAPS]
    ours = first.segments.sum(axis=1)[:, None] + moved
    theirs = second.segments.sum(axis=1)[:, None] - moved
    gaps = abs(ours[0] / ours[1].clip(min=1e-9) - theirs[0] / theirs[1].clip(min=1e-9))
    return float((gaps >= gaps[0] * (1 - 1e-9)).mean())


def spread(total: int, wanted: int | None) -> list[int]:
    """`wanted` evenly spaced numbers below `total`, or all of them."""
    count = min(total, wanted or total)
    return [i * total // count for i in range(count)]
