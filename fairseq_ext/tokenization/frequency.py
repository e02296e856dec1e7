"""Which tokens of a vocabulary are the frequent ones.

An id is no rank: the vocabulary of OPUS-MT's tc-big models, for one, is in alphabetical order.
"""

import math
from collections.abc import Sequence

import numpy as np

from fairseq_ext.tokenization.special_ids import FIRST_WORD
from fairseq_ext.tokenization.subwords import Subwords

_SAMPLED_WORDS = 2000
_HEAD_SHARE = 0.1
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
    words = symbols[FIRST_WORD:]
    word_counts = counts[FIRST_WORD:]
    if _are_real_counts(word_counts):
        return _heaviest_first(symbols, word_counts)
    if subwords is None or _starts_high(_sample_scores(words, subwords)):
        return np.arange(len(symbols))
    return _heaviest_first(symbols, [subwords.score(word) for word in words])


def frequency_ranks(
    symbols: Sequence[str], counts: Sequence[int] = (), subwords: Subwords | None = None
) -> np.ndarray:
    """Give each id its place in `frequency_order`: [vocabulary]."""
    return np.argsort(frequency_order(symbols, counts, subwords))


def complete_counts(symbols: Sequence[str], counts: Sequence[int], subwords: Subwords) -> list[int]:
    """Keep a dictionary's counts if they are real, or make up some that fall with frequency.

    A unigram model's probabilities beat even an order of frequency, which may be of two languages.
    """
    if _are_real_counts(counts[FIRST_WORD:]):
        return list(counts)
    words = symbols[FIRST_WORD:]
    scores = _sample_scores(words, subwords)
    are_probabilities = (scores % 1 != 0).any()  # BPE's scores are whole numbers.
    if are_probabilities:
        order = _heaviest_first(symbols, [subwords.score(word) for word in words])
    else:
        order = frequency_order(symbols, counts, subwords)
    ranks = np.argsort(order)
    return (len(symbols) - ranks).tolist()


def _heaviest_first(symbols: Sequence[str], weights: Sequence[float]) -> np.ndarray:
    """Sort ids by the weights of all but the special symbols, which stay first."""
    negated = -np.array(weights, dtype=np.float64)
    is_sorted = (negated[:-1] <= negated[1:]).all()
    if is_sorted:
        return np.arange(len(symbols))
    words = np.array(symbols[FIRST_WORD:])
    order = np.lexsort((words, negated))  # fairseq too sorts equals by their spelling.
    return np.concatenate([np.arange(FIRST_WORD), FIRST_WORD + order])


def _are_real_counts(counts: Sequence[float]) -> bool:
    """Tell counts from what converters write instead: one number for all symbols, or their ids."""
    if len(set(counts) - {0}) < 2:
        return False
    are_ids = (np.diff(counts) == 1).all()
    return not are_ids


def _sample_scores(words: Sequence[str], subwords: Subwords) -> np.ndarray:
    """Score evenly spaced words, and leave out those of which the subword model says nothing.

    Nor do single characters count, which BPE puts last however frequent they are.
    """
    step = max(len(words) // _SAMPLED_WORDS, 1)
    scores = np.array([subwords.score(word) for word in words[::step] if len(word) > 1])
    return scores[np.isfinite(scores)]


def _starts_high(scores: np.ndarray) -> bool:
    """Tell whether the first scores are among the highest. So they are if there are none."""
    if not len(scores):
        return True
    head = scores[: math.ceil(_HEAD_SHARE * len(scores))]
    share_above_head = (scores > np.median(head)).mean()
    return bool(share_above_head <= _HEAD_PLACE)
