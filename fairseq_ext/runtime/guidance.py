"""Guided decoding: the path through each position's best few tokens that n-grams find fluent.

The search is written once, for numpy on the host and for torch in a CUDA graph: `xp` is either
library. Its shapes are fixed, and it reads no value back.
"""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fairseq_ext.runtime.engine import EOS, PAD
from fairseq_ext.runtime.ngrams import Array, NgramModel

CANDIDATES = 4
"""The tokens that a position may choose from."""
WEIGHT = 0.3
"""Of the n-grams against the student, by default."""
MARGIN = 5.0
"""A candidate must be within so many nats of its position's best."""
_START = 2  # The tokens of context before a text's first.


class Guide(NamedTuple):
    ngrams: NgramModel
    bonus: float
    """What a token earns beside its n-gram log-probability, in nats. It sets the length."""
    has_digit: Array
    """[target vocabulary] booleans"""
    is_capital: Array
    """[target vocabulary] booleans: whether the first letter is anything but lower case."""
    namesakes: Array
    """[source vocabulary], the target token that is spelled the same, or else padding."""

    def converted(self, convert: Callable[[Array], Array]) -> "Guide":
        ngrams = NgramModel(self.ngrams.size, *map(convert, self.ngrams[1:]))
        return Guide(ngrams, self.bonus, *map(convert, self[2:]))

    def save(self, path: Path) -> None:
        arrays = self.ngrams._asdict() | self._asdict()
        del arrays["ngrams"]
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Guide":
        with np.load(path) as saved:
            ngrams = NgramModel(int(saved["size"]), *(saved[n] for n in NgramModel._fields[1:]))
            return cls(ngrams, float(saved["bonus"]), *(saved[n] for n in cls._fields[2:]))

    def search(
        self, xp: ModuleType, weight: float, sources: Array, candidates: Array, scores: Array
    ) -> tuple[Array, Array]:
        """
        Args:
            sources: [batch, source] tokens.
            candidates: [batch, width, candidates] tokens, the student's best first.
            scores: the same shape; log-probabilities, or those plus a constant for each position.

        Returns:
            The chosen candidates and their scores, both [batch, width].
        """
        rows, times = _indices(xp, candidates[:, :1, 0]), _indices(xp, candidates[0, :, 0])
        path = viterbi(xp, self.transitions(xp, weight, sources, candidates, scores))
        return candidates[rows, times, path], scores[rows, times, path]

    def transitions(
        self, xp: ModuleType, weight: float, sources: Array, candidates: Array, scores: Array
    ) -> Array:
        """The score of each candidate after each of the position before: [batch, width, from, to].

        A path's text further back than that is taken to be the student's own. So all look-ups are
        done at once, and the search needs one state a candidate.
        """
        best, rows = candidates[:, :, 0], _indices(xp, candidates[:, :1, 0])
        is_new = (best > PAD) & (best != _shifted(xp, best, EOS))
        ends = is_new.cumsum(1) + _START  # Each position's last token so far, as a place in `text`.
        text = xp.full_like(xp.concatenate([best, *[best[:, :1]] * (_START + 2)], axis=1), EOS)
        text[rows, ends * is_new] = best  # Place 0 takes what is no token of the text.
        before, last, after = text[rows, ends - 1], text[rows, ends], text[rows, ends + 1]

        # Names and numbers are rare in any text, so they are the student's alone. A name is a token
        # of the source that starts with a capital, or that follows the same token as there.
        copyable, digit = self.namesakes[sources], self.has_digit
        follows = before[..., None] == _shifted(xp, copyable, PAD)[:, None]
        is_name = follows | self.is_capital[copyable][:, None]
        is_fixed = (is_name & (best[..., None] == copyable[:, None])).any(2)
        is_fixed |= digit[last] | (digit[before] & digit[after])  # With a sign between digits.
        is_barred = is_fixed[..., None] | digit[candidates]
        is_barred |= scores < scores[:, :, :1] - MARGIN
        is_barred[:, :, 0] = False

        # The two tokens that the text ends in, after each candidate.
        past = _shifted(xp, xp.stack([before, last, best], axis=2), EOS)
        adds = (candidates > PAD) & (candidates != past[..., 2:])
        first = xp.where(adds, past[..., 1:2], past[..., :1])
        second = xp.where(adds, candidates, past[..., 1:2])
        origins = _shifted(xp, xp.stack([first, second, candidates, 1 * is_barred], axis=3), EOS)
        writes = ((candidates > PAD) & ~is_barred)[:, :, None]
        writes = writes & (candidates[:, :, None] != origins[..., 2:3]) & (origins[..., 3:] != 1)
        fluency = self._log_probs(xp, origins[..., :2], candidates, writes) + self.bonus

        return xp.where(is_barred, -np.inf, scores)[:, :, None] + weight * fluency * writes

    def _log_probs(self, xp: ModuleType, contexts: Array, tokens: Array, needed: Array) -> Array:
        """Of [batch, width, to] tokens after [batch, width, from, 2] contexts.

        Few of the [batch, width, from, to] are needed, but a GPU would have to wait to know which.
        """
        if xp is not np:
            pairs = contexts[..., :1], contexts[..., 1:]
            return self.ngrams.log_prob(xp, *pairs, tokens[:, :, None])
        row, time, origin, choice = places = needed.nonzero()
        found, pairs = np.zeros(needed.shape, np.float32), contexts[row, time, origin].T
        found[places] = self.ngrams.log_prob(np, pairs[0], pairs[1], tokens[row, time, choice])
        return found


def viterbi(xp: ModuleType, transitions: Array) -> Array:
    """The [batch, time] states of the best path from state 0, by [batch, time, from, to] scores.

    Neighbouring steps are joined in pairs, then those in pairs, and so on. So the number of
    operations grows with the logarithm of the time, and that number decides the cost of a sentence.
    """
    time = transitions.shape[1]
    free = xp.zeros_like(transitions[:, : (1 << (time - 1).bit_length()) - time])
    joined, levels = xp.concatenate([transitions, free], axis=1), []  # To a power of two.
    states = xp.concatenate([joined[:, :1, 0, 0], joined[:, :, 0, 0]], axis=1)
    states = xp.zeros_like(states, dtype=xp.int64)  # Before the first step, and after each.
    while joined.shape[1] > 1:
        levels.append(joined[:, ::2, :, :, None] + joined[:, 1::2, None])  # From, through, to.
        joined = xp.amax(levels[-1], axis=3)
    rows, times = _indices(xp, states[:, :1]), _indices(xp, states[0])
    states[:, -1] = joined[:, 0, 0].argmax(1)
    for level, ways in reversed(list(enumerate(levels))):
        ends = states[:, :: 2 << level]
        through = ways[rows, times[: ways.shape[1]], ends[:, :-1], :, ends[:, 1:]]
        states[:, 1 << level :: 2 << level] = through.argmax(2)
    return states[:, 1 : time + 1]


def _indices(xp: ModuleType, values: Array) -> Array:
    """`arange` of the length of [n] or [n, 1] integers, in their shape and on their device."""
    return xp.ones_like(values).cumsum(0) - 1


def _shifted(xp: ModuleType, values: Array, first: int) -> Array:
    """[batch, time, ...] values, one step later."""
    return xp.concatenate([xp.full_like(values[:, :1], first), values[:, :-1]], axis=1)
