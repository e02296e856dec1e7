"""A trigram model with interpolated absolute discounting, as arrays.

An n-gram's key is its tokens read as the digits of a number, whose base is the size of the
vocabulary. Token 0 is the blank, which no text holds, so n-grams of different orders never share a
key. `log_prob` takes numpy arrays or torch tensors, with that library as `xp`.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from fairseq_ext.runtime.search.hashing import Array, index_of, perfect_hash
from fairseq_ext.tokenization.special_ids import BOS, EOS

DISCOUNT = 0.8
_UNSEEN = 0.5  # What each token's own count starts from.


def ngram_keys(text: np.ndarray, size: int) -> np.ndarray:
    """The key of every unigram, bigram and trigram of [tokens] sentences that follow each other.

    End-of-sentence also stands for the start, and no n-gram reaches across it.
    """
    text = np.concatenate([[EOS, EOS], text[text != BOS]]).astype(np.int64)
    first = text[:-2]
    second = text[1:-1]
    token = text[2:]
    bigrams = second * size + token
    return np.concatenate([token, bigrams, (first * size**2 + bigrams)[second != EOS]])


class NgramModel(NamedTuple):
    size: int
    """Of the vocabulary."""
    keys: Array
    """[n-grams], rising. The first `size` are all the tokens."""
    log_probs: Array
    """[n-grams], of each one's last token after the others."""
    backoffs: Array
    """[n-grams], the log of the share that each leaves, as a context, to the order below."""
    moduli: Array
    indices: Array
    """These two are the `perfect_hash` of the keys."""

    @classmethod
    def estimate(cls, keys: np.ndarray, counts: np.ndarray, size: int) -> "NgramModel":
        """From rising keys and their counts. What pruning has taken goes to the order below."""
        is_token = keys < size
        tokens = np.bincount(keys[is_token], counts[is_token], size)
        keys = np.concatenate([np.arange(size), keys[~is_token]])
        counts = np.concatenate([tokens, counts[~is_token]])
        shares = np.ones(len(keys))
        probabilities = np.ones(len(keys))
        probabilities[:size] = (tokens + _UNSEEN) / (tokens + _UNSEEN).sum()
        for low in (size, size**2):
            order = slice(*keys.searchsorted([low, low * size]))
            context, shorter = map(keys.searchsorted, (keys[order] // size, keys[order] % low))
            own = (counts[order] - DISCOUNT) / counts[context]
            shares -= np.bincount(context, own, len(keys))
            probabilities[order] = own + shares[context] * probabilities[shorter]
        log_probs, backoffs = (np.log(x).astype(np.float32) for x in (probabilities, shares))
        return cls(size, keys, log_probs, backoffs, *perfect_hash(keys))

    def log_prob(self, xp: ModuleType, context: Array, token: Array) -> Array:
        """Of each token after two others, which are given by their key. The shapes broadcast."""
        second = context % self.size
        trigram = context * self.size + token
        keys = xp.stack([second * self.size + token, trigram // self.size, trigram])
        places = index_of(keys, self.moduli, self.indices)
        known = self.keys[places] == keys
        own = self.log_probs[places[::2]]
        bigram = xp.where(known[0], own[0], self.backoffs[second] + self.log_probs[token])
        return xp.where(known[2], own[1], bigram + self.backoffs[places[1]] * known[1])
