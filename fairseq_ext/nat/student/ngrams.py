"""The n-grams of a student's training targets, which guide its decoding."""

from functools import cached_property

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.nat.student.counts import Counts
from fairseq_ext.runtime.search.guidance import Guide
from fairseq_ext.runtime.search.ngrams import NgramModel
from fairseq_ext.tokenization.joining import is_byte
from fairseq_ext.tokenization.special_ids import PAD, UNK

_MOST = 400_000  # Each takes 12 bytes of a checkpoint.
_BONUS_UNIT = 0.001


def namesakes(source: Dictionary, target: Dictionary) -> np.ndarray:
    """[source vocabulary], the target token that is spelled the same, or else padding."""
    found = np.array([target.indices.get(symbol, PAD) for symbol in source.symbols])
    return np.where(found > UNK, found, PAD)


class NgramCounts(Counts):
    _ARRAYS = (*Counts._ARRAYS, "bonus")

    def __init__(self, source: Dictionary, target: Dictionary) -> None:
        super().__init__(len(target), _MOST)
        self.bonus = np.zeros(1, np.int64)
        self._namesakes = namesakes(source, target)
        self._symbols = target.symbols[:]

    def set_bonus(self, nats: float) -> None:
        self.bonus[:] = round(nats / _BONUS_UNIT)  # In place, for a checkpoint that is being saved.

    def cross_entropy(self) -> float:
        """Of the counted text under its bigrams, in nats a token."""
        model = self._guide.ngrams
        is_bigram = (self.keys >= self.size) & (self.keys < self.size**2)
        log_probs = model.log_probs[model.keys.searchsorted(self.keys[is_bigram])]
        return float(-log_probs @ self.counts[is_bigram] / max(self.counts[is_bigram].sum(), 1))

    @property
    def guide(self) -> Guide | None:
        """None until a text has been counted."""
        if not len(self.keys):
            return None
        return self._guide._replace(bonus=int(self.bonus[0]) * _BONUS_UNIT)

    @cached_property
    def _guide(self) -> Guide:
        digits = [any(map(str.isdecimal, s)) and not is_byte(s) for s in self._symbols]
        firsts = (symbol.lstrip("▁")[:1] for symbol in self._symbols)
        capitals = [first.isalpha() and not first.islower() for first in firsts]
        ngrams = NgramModel.estimate(self.keys, self.counts, self.size)
        return Guide(ngrams, 0.0, np.array(digits), np.array(capitals), self._namesakes)

    def _is_worth_keeping(self, keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Most trigrams are seen once, and those add nothing."""
        return (counts > 1) | (keys < self.size**2)

    def _changed(self) -> None:
        vars(self).pop("_guide", None)
