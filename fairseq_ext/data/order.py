"""Noticing translations that are out of order: a long source has a long translation."""

import numpy as np

_STRETCH, _FEWEST = 200, 20
_USUAL, _WEAKEST = 0.8, 0.5
_WINDOW, _SHIFTS, _SURE = 40, (-1, 1, -2, 2, -3, 3), 0.7


def first_disorder(
    sources: np.ndarray, translations: np.ndarray, references: np.ndarray | None
) -> range | None:
    """The first stretch of lines whose lengths follow the sources' half as well as they should.

    The arguments are [lines] lengths, in any units. The references show how well that is: in text
    that is sorted by length, for one, a stretch has too little spread to tell.
    """
    if len(sources) < _FEWEST:
        return None
    for lines in np.array_split(np.arange(len(sources)), max(len(sources) // _STRETCH, 1)):
        given = sources[lines]
        if references is not None:
            expected = _rank_correlation(given, references[lines])
        else:
            expected = _USUAL if given.std() > given.mean() / 5 else 0
        if expected > _WEAKEST and _rank_correlation(given, translations[lines]) < expected / 2:
            return range(lines[0], lines[-1] + 1)
    return None


def first_shift(sources: np.ndarray, translations: np.ndarray) -> range | None:
    """The first few lines whose translations follow the sources of neighbouring lines."""
    last = len(sources) - _WINDOW
    for start in (*range(0, last, _WINDOW // 2), last) if last >= 0 else ():
        lines = np.arange(start, start + _WINDOW)
        own = _rank_correlation(sources[lines], translations[lines])
        for shift in _SHIFTS if own < _WEAKEST else ():
            others = translations[(lines + shift) % len(sources)]
            if _rank_correlation(sources[lines], others) > max(own + _WEAKEST, _SURE):
                return range(lines[0], lines[-1] + 1)
    return None


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's, which a few outputs that loop cannot upset. It is 0 if a side is constant."""
    one, other = (np.sign(x[:, None].astype(np.int64) - x).sum(axis=1) for x in (first, second))
    return float(one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), 1))
