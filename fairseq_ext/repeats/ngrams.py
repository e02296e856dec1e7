"""The measures of repetition of Welleck et al. (2020), on plain sequences of words or ids."""

from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean

ORDERS = (1, 2, 3, 4)
"""The lengths of n-gram that a report shows."""


def seq_rep(texts: Iterable[Sequence[Hashable]], n: int, padding: Hashable = None) -> float | None:
    """Return the mean over the texts of 1 - distinct n-grams / n-grams.

    An n-gram that holds the `padding` does not count. A text without an n-gram is left out of the
    mean, and the result is None if that leaves no text.
    """
    if n < 1:
        raise ValueError(f"an n-gram has at least 1 token, got n = {n}")
    shares = []
    for text in texts:
        shifted = [text[offset:] for offset in range(n)]
        ngrams = [ngram for ngram in zip(*shifted, strict=False) if padding not in ngram]
        if ngrams:
            shares.append(1 - len(set(ngrams)) / len(ngrams))
    return fmean(shares) if shares else None


def uniq_seq(texts: Iterable[Sequence[Hashable]], padding: Hashable = None) -> int:
    """Return the number of distinct tokens over all texts, without the `padding`."""
    tokens: set[Hashable] = set()
    for text in texts:
        tokens.update(text)
    tokens.discard(padding)
    return len(tokens)
