"""Means with bootstrap intervals, and a paired test between two of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
SWAPS = 10_000
_AT_ONCE = 50


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None
    """95%, from resampling the segments. A figure that is no mean has none."""
    segments: np.ndarray | None = None
    """[2, segments] each one's sum and count."""


Figures = dict[str, Estimate]


def mean(
    sums: ArrayLike, counts: ArrayLike, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Estimate:
    """`transform` of the ratio of the totals, from each segment's sum and count."""
    segments = np.array([sums, counts], dtype=np.float64)  # [2, segments]
    size, generator = segments.shape[1], np.random.default_rng(0)
    draws = (generator.integers(size, size=(_AT_ONCE, size)) for _ in range(RESAMPLES // _AT_ONCE))
    resampled = (segments[:, draw].sum(axis=2) for draw in draws)
    totals = np.column_stack([segments.sum(axis=1), *resampled])  # [2, 1 + RESAMPLES]
    totals = totals[:, totals[1] > 0]
    ratios = transform(totals[0] / totals[1])
    low, high = np.percentile(ratios[1:], [2.5, 97.5])
    return Estimate(float(ratios[0]), (float(low), float(high)), segments)


def paired_p(first: Estimate, second: Estimate) -> float | None:
    """How often two means differ as much when their segments are swapped at random, pair by pair.

    None unless both are means over the same segments.
    """
    if first.segments is None or second.segments is None:
        return None
    if first.segments.shape != second.segments.shape:
        return None
    change, generator = second.segments - first.segments, np.random.default_rng(0)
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
