"""A trigram model with interpolated absolute discounting, as sorted arrays.

An n-gram's key is its tokens read as the digits of a number, whose base is the size of the
vocabulary. Token 0 is the blank, which no text holds, so n-grams of different orders never share a
key. `log_prob` takes numpy arrays or torch tensors, with that library as `xp`.
"""

from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fairseq_ext.runtime.engine import BOS, EOS

Array: TypeAlias = Any
"""A numpy array or a torch tensor."""

DISCOUNT = 0.8
_UNSEEN = 0.5  # What each token's own count starts from.


def ngram_keys(text: np.ndarray, size: int) -> np.ndarray:
    """The key of every unigram, bigram and trigram of [tokens] sentences that follow each other.

    End-of-sentence also stands for the start, and no n-gram reaches across it.
    """
    text = np.concatenate([[EOS, EOS], text[text != BOS]]).astype(np.int64)
    first, second, token = text[:-2], text[1:-1], text[2:]
    bigrams = second * size + token
    return np.concatenate([token, bigrams, (first * size**2 + bigrams)[second != EOS]])


class NgramModel(NamedTuple):
    size: int
    """Of the vocabulary."""
    keys: Array
    """[n-grams], rising. The first `size` are all the tokens, and the last matches nothing."""
    log_probs: Array
    """[n-grams], of each one's last token after the others."""
    backoffs: Array
    """[n-grams], the log of the share that each leaves, as a context, to the order below."""

    @classmethod
    def estimate(cls, keys: np.ndarray, counts: np.ndarray, size: int) -> "NgramModel":
        """From rising keys and their counts. What pruning has taken goes to the order below."""
        is_token = keys < size
        tokens = np.bincount(keys[is_token], counts[is_token], size)
        keys = np.concatenate([np.arange(size), keys[~is_token], [np.iinfo(np.int64).max]])
        counts = np.concatenate([tokens, counts[~is_token], [0]])
        shares, probabilities = np.ones(len(keys)), np.ones(len(keys))
        probabilities[:size] = (tokens + _UNSEEN) / (tokens + _UNSEEN).sum()
        for low in (size, size**2):
            order = slice(*keys.searchsorted([low, low * size]))
            context, shorter = map(keys.searchsorted, (keys[order] // size, keys[order] % low))
            own = (counts[order] - DISCOUNT) / counts[context]
            shares -= np.bincount(context, own, len(keys))
            probabilities[order] = own + shares[context] * probabilities[shorter]
        return cls(size, keys, *(np.log(x).astype(np.float32) for x in (probabilities, shares)))

    def log_prob(self, xp: ModuleType, first: Array, second: Array, token: Array) -> Array:
        """Of each token after two others. The three shapes broadcast."""
        context = first * self.size + second
        found = self.backoffs[second] + self.log_probs[token]
        found = self._look_up(xp, self.log_probs, second * self.size + token, found)
        found = found + self._look_up(xp, self.backoffs, context, 0.0)
        return self._look_up(xp, self.log_probs, context * self.size + token, found)

    def _look_up(self, xp: ModuleType, values: Array, keys: Array, missing: Array) -> Array:
        places = xp.searchsorted(self.keys, keys)
        return xp.where(self.keys[places] == keys, values[places], missing)
