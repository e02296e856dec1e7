"""How much a text repeats itself."""

from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean

ORDERS = (1, 2, 3, 4)


def seq_reps(texts: Iterable[Sequence[Hashable]], n: int) -> list[float]:
    """1 - distinct n-grams / n-grams, for each text that has an n-gram."""
    if n < 1:
        raise ValueError(f"an n-gram has at least 1 token, got n = {n}")
    return [
        1 - len(set(zip(*(text[i:] for i in range(n)), strict=False))) / (len(text) - n + 1)
        for text in texts
        if len(text) >= n
    ]


def seq_rep(texts: Iterable[Sequence[Hashable]], n: int = 4) -> float | None:
    """The mean share of repeated n-grams over lists of words or ids; None if none has an n-gram."""
    shares = seq_reps(texts, n)
    return fmean(shares) if shares else None


def uniq_seq(texts: Iterable[Sequence[Hashable]]) -> int:
    """The number of distinct tokens over all texts."""
    return len({token for text in texts for token in text})
