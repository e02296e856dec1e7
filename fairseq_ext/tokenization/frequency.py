"""Which tokens of a vocabulary are the frequent ones.

An id is no rank: the vocabulary of OPUS-MT's tc-big models, for one, is in alphabetical order.
"""

import math
from collections.abc import Sequence

import numpy as np

from fairseq_ext.tokenization.special_ids import UNK
from fairseq_ext.tokenization.subwords import Subwords

_FIRST_WORD = UNK + 1
_SAMPLE = 2000
_HEAD = 0.1
_HEAD_PLACE = 0.3
"""In a vocabulary that is in order of frequency, half of the first tenth of the words are among
this share of all that a subword model scores highest. In any other order that takes about half."""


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
        if subwords is None or _starts_high(_sample_scores(words, subwords)):
            return np.arange(len(symbols))
        weights = [subwords.score(word) for word in words]
    return _heaviest_first(symbols, weights)


def frequency_ranks(
    symbols: Sequence[str], counts: Sequence[int] = (), subwords: Subwords | None = None
) -> np.ndarray:
    """Give each id its place in `frequency_order`: [vocabulary]."""
    return np.argsort(frequency_order(symbols, counts, subwords))


def complete_counts(symbols: Sequence[str], counts: Sequence[int], subwords: Subwords) -> list[int]:
    """Keep a dictionary's counts if they are real, or make up some that fall with frequency.

    A unigram model's probabilities beat even an order of frequency, which may be of two languages.
    """
    if _are_real(counts[_FIRST_WORD:]):
        return list(counts)
    words = symbols[_FIRST_WORD:]
    are_probabilities = (_sample_scores(words, subwords) % 1 != 0).any()  # BPE's are whole numbers.
    if are_probabilities:
        order = _heaviest_first(symbols, [subwords.score(word) for word in words])
    else:
        order = frequency_order(symbols, counts, subwords)
    return (len(symbols) - np.argsort(order)).tolist()


def _heaviest_first(symbols: Sequence[str], weights: Sequence[float]) -> np.ndarray:
    """Sort ids by the weights of all but the special symbols, which stay first."""
    negated = -np.array(weights, dtype=np.float64)
    if (negated[:-1] <= negated[1:]).all():
        return np.arange(len(symbols))
    words = np.array(symbols[_FIRST_WORD:])
    order = np.lexsort((words, negated))  # fairseq too sorts equals by their spelling.
    return np.concatenate([np.arange(_FIRST_WORD), _FIRST_WORD + order])


def _are_real(counts: Sequence[float]) -> bool:
    """Tell counts from what converters write instead: one number for all symbols, or their ids."""
    if len(set(counts) - {0}) < 2:
        return False
    return bool((np.diff(counts) != 1).any())


def _sample_scores(words: Sequence[str], subwords: Subwords) -> np.ndarray:
    """Score evenly spaced words, and leave out those of which the subword model says nothing.

    Nor do single characters count, which BPE puts last however frequent they are.
    """
    step = max(len(words) // _SAMPLE, 1)
    scores = np.array([subwords.score(word) for word in words[::step] if len(word) > 1])
    return scores[np.isfinite(scores)]


def _starts_high(scores: np.ndarray) -> bool:
    """Tell whether the first scores are among the highest. So they are if there are none."""
    if not len(scores):
        return True
    head = scores[: math.ceil(_HEAD * len(scores))]
    return bool((scores > np.median(head)).mean() <= _HEAD_PLACE)
