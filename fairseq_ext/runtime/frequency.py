"""Which tokens of a vocabulary are the frequent ones.

An id is no rank: the vocabulary of OPUS-MT's tc-big models, for one, is in alphabetical order.
"""

from collections.abc import Sequence

import numpy as np

from fairseq_ext.runtime.engine import UNK
from fairseq_ext.runtime.subwords import Subwords

_FIRST_WORD = UNK + 1
_SAMPLE = 2000
_AGREEMENT = 0.25
"""The rank correlation of ids and a subword model's scores that shows an order of frequency.

Vocabularies in that order have from 0.4 to 1, and those of tc-big have 0.
"""


def frequency_order(
    symbols: Sequence[str], counts: Sequence[int] = (), subwords: Subwords | None = None
) -> np.ndarray:
    """Sort a dictionary's ids from the most frequent token to the rarest: [vocabulary].

    The special symbols stay first. The dictionary's `counts` decide, if they are real. Else its
    own order stands, unless the scores of the subword model show that it is none of frequency.
    """
    words = symbols[_FIRST_WORD:]
    weights: Sequence[float] = counts[_FIRST_WORD:]
    if not _are_real(weights):
        if subwords is None or _follows_scores(words, subwords):
            return np.arange(len(symbols))
        weights = [subwords.score(word) for word in words]
    negated = -np.array(weights, dtype=np.float64)
    if (negated[:-1] <= negated[1:]).all():
        return np.arange(len(symbols))
    order = np.lexsort((np.array(words), negated))  # fairseq too sorts equals by their spelling.
    return np.concatenate([np.arange(_FIRST_WORD), _FIRST_WORD + order])


def frequency_ranks(
    symbols: Sequence[str], counts: Sequence[int] = (), subwords: Subwords | None = None
) -> np.ndarray:
    """Give each id its place in `frequency_order`: [vocabulary]."""
    return np.argsort(frequency_order(symbols, counts, subwords))


def complete_counts(symbols: Sequence[str], counts: Sequence[int], subwords: Subwords) -> list[int]:
    """Keep a dictionary's counts if they are real, or make up some that fall with frequency."""
    if _are_real(counts[_FIRST_WORD:]):
        return list(counts)
    return (len(symbols) - frequency_ranks(symbols, counts, subwords)).tolist()


def _are_real(counts: Sequence[float]) -> bool:
    """Tell counts from what converters write instead: one number for all symbols, or their ids."""
    if len(set(counts) - {0}) < 2:
        return False
    return bool((np.diff(counts) != 1).any())


def _follows_scores(words: Sequence[str], subwords: Subwords) -> bool:
    """Tell whether earlier words tend to have higher scores. Without scores, they count as such."""
    step = max(len(words) // _SAMPLE, 1)
    scores = np.array([subwords.score(word) for word in words[::step]])
    scores = scores[np.isfinite(scores)]
    if len(np.unique(scores)) < 2:
        return True
    places = np.argsort(np.argsort(-scores, kind="stable"))
    return bool(np.corrcoef(places, np.arange(len(places)))[0, 1] >= _AGREEMENT)
