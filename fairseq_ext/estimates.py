"""Means with bootstrap intervals."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
_AT_ONCE = 50


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None
    """95%, from resampling the segments. A figure that is no mean has none."""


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
    ratios = transform(totals[0] / totals[1])
    low, high = np.percentile(ratios[1:], [2.5, 97.5])
    return Estimate(float(ratios[0]), (float(low), float(high)))


def spread(total: int, wanted: int | None) -> list[int]:
    """`wanted` evenly spaced numbers below `total`, or all of them."""
    count = min(total, wanted or total)
    return [i * total // count for i in range(count)]
