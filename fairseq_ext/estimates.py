"""Means and counts with intervals, and a paired test between two means."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
SWAPS = 10_000
_AT_ONCE = 50
"""The resamples or swaps that are drawn together, which bounds the memory."""
_DEVIATIONS = 1.96  # So many on each side hold 95% of a normal distribution.
_TINY = 1e-9


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None
    """95%, over other samples of as many segments."""
    segments: np.ndarray | None = None
    """[2, segments] each one's sum and count."""


Figures = dict[str, Estimate]
"""Estimates by the name of their column."""


def bootstrap_mean(
    sums: ArrayLike, counts: ArrayLike, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Estimate:
    """Estimate a mean from each segment's sum and count, with an interval from resampling them.

    `transform` is applied to the mean, as `np.exp` is for a perplexity.
    """
    segments = np.array([sums, counts], dtype=np.float64)  # [2, segments]
    size = segments.shape[1]
    generator = np.random.default_rng(0)
    totals = [segments.sum(axis=1)]  # The sample itself comes first.
    for _ in range(RESAMPLES // _AT_ONCE):
        drawn = generator.integers(size, size=(_AT_ONCE, size))
        totals.append(segments[:, drawn].sum(axis=2))
    total_sums, total_counts = np.column_stack(totals)  # Both [1 + RESAMPLES]

    has_counts = total_counts > 0
    means = transform(total_sums[has_counts] / total_counts[has_counts])
    value = float(means[0])
    if size < 2:  # Resampling one segment would give an interval of no width.
        return Estimate(value, None, segments)
    low, high = np.percentile(means[1:], [2.5, 97.5])
    return Estimate(value, (float(low), float(high)), segments)


def count_distinct(segments: Iterable[Iterable[Hashable]]) -> Estimate:
    """Count the distinct values of all segments, with an interval from the jackknife.

    Resampling would not do, since a segment that is drawn twice adds no value. The jackknife's
    variance is on average no less than the true one (Efron and Stein, 1981).
    """
    value_sets = [set(segment) for segment in segments]
    segments_with = Counter[Hashable]()
    for values in value_sets:
        segments_with.update(values)
    count = len(segments_with)
    if len(value_sets) < 2:
        return Estimate(count)

    unique_values = {value for value, holders in segments_with.items() if holders == 1}
    lost_without = [len(values & unique_values) for values in value_sets]
    variance = (len(value_sets) - 1) * np.var(lost_without)
    margin = _DEVIATIONS * float(np.sqrt(variance))
    return Estimate(count, (max(count - margin, 0.0), count + margin))


def paired_p(first: Estimate, second: Estimate) -> float | None:
    """Find how often two means differ as much when their segments are swapped at random, in pairs.

    It is None unless both are means over the same segments.
    """
    if first.segments is None or second.segments is None:
        return None
    if first.segments.shape != second.segments.shape:
        return None
    differences = second.segments - first.segments
    differences = differences[:, differences.any(axis=0)]  # [2, segments that differ]

    generator = np.random.default_rng(0)
    shifts = [np.zeros(2)]  # The segments as they are come first.
    for _ in range(SWAPS // _AT_ONCE):
        is_swapped = generator.random((differences.shape[1], _AT_ONCE)) < 0.5
        shifts.append(differences @ is_swapped)
    shift = np.column_stack(shifts)  # [2, 1 + SWAPS]

    gaps = abs(_shifted_means(first.segments, shift) - _shifted_means(second.segments, -shift))
    observed = gaps[0] * (1 - _TINY)  # A gap that equals it but for rounding counts too.
    return float((gaps >= observed).mean())


def _shifted_means(segments: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Add [2, swaps] shifts to the totals of [2, segments] sums and counts, and divide: [swaps]."""
    sums, counts = segments.sum(axis=1)[:, None] + shift
    return sums / counts.clip(min=_TINY)


def evenly_spaced(total: int, wanted: int | None) -> list[int]:
    """Choose `wanted` evenly spaced numbers below `total`, or all of them."""
    count = min(total, wanted) if wanted else total
    return [i * total // count for i in range(count)]
