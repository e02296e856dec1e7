"""Guided decoding: the path through each position's best few tokens that n-grams find fluent.

The search is written once, for numpy on the host and for torch in a CUDA graph: `xp` is either
library. Its shapes are fixed, and it reads no value back. Within it the batch is the last axis,
since numpy is slow where that axis is short.
"""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fairseq_ext.runtime.search.hashing import Array
from fairseq_ext.runtime.search.ngrams import NgramModel
from fairseq_ext.tokenization.special_ids import EOS, PAD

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
        sources, candidates, scores = map(_transposed, (sources, candidates, scores))
        path = viterbi(xp, self.transitions(xp, weight, sources, candidates, scores))
        chosen = path.T, _arange(xp, len(path), path), _arange(xp, path.shape[1], path)[:, None]
        return candidates[chosen], scores[chosen]

    def transitions(
        self, xp: ModuleType, weight: float, sources: Array, candidates: Array, scores: Array
    ) -> Array:
        """The score of each candidate after each of the position before: [from, to, width, batch].

        The arguments are those of `search`, with their axes reversed. A path's text further back
        than one position is taken to be the student's own. So all look-ups are done at once, and
        the search needs one state a candidate.
        """
        previous = _shifted(xp, candidates, EOS)
        is_token = candidates > PAD
        best = candidates[0]
        rows = _arange(xp, candidates.shape[2], candidates)
        is_new = is_token & (candidates != previous[0])
        ends = is_new[0].cumsum(0) + _START  # Each position's last token so far, in `text`.
        text = _full(xp, (len(best) + _START + 2, len(rows)), EOS, best)
        text[ends * is_new[0], rows] = best  # Place 0 takes what is no token of the text.
        near = text[ends + _arange(xp, 3, best)[:, None, None] - 1, rows]
        before, digit = near[0], self.has_digit[near]  # Of that token, and of its two neighbours.

        # Names and numbers are rare in any text, so they are the student's alone. A name is a token
        # of the source that starts with a capital, or that follows the same token as there.
        copyable = self.namesakes[sources]
        is_name = (before == _shifted(xp, copyable, PAD)[:, None]) | self.is_capital[best]
        is_fixed = (is_name & (best == copyable[:, None])).any(0)
        is_fixed |= digit[1] | (digit[0] & digit[2])  # With a sign between digits.
        is_barred = is_fixed | self.has_digit[candidates] | (scores < scores[0] - MARGIN)
        is_barred[0] = False

        # The key of the two tokens that the text ends in, after each candidate.
        size = self.ngrams.size
        is_free = ~is_barred
        past = _shifted(xp, before * size + near[1], EOS * size + EOS)
        contexts = xp.where(is_new, past % size * size + candidates, past)
        contexts = _shifted(xp, contexts * is_free, EOS * size + EOS)[:, None]  # 0 if barred.
        writes = is_token & is_free & (contexts > 0) & (candidates != previous[:, None])
        gains = self._gains(xp, weight, contexts, candidates, writes)
        return xp.where(is_barred, -np.inf, scores) + gains

    def _gains(
        self, xp: ModuleType, weight: float, contexts: Array, tokens: Array, writes: Array
    ) -> Array:
        """What [to, width, batch] tokens earn after [from, 1, width, batch] contexts.

        Few of the [from, to, width, batch] steps write a token, but a GPU would have to wait to
        know which.
        """

        def gain(contexts: Array, tokens: Array) -> Array:
            return weight * (self.ngrams.log_prob(xp, contexts, tokens) + self.bonus)

        if xp is not np:
            return gain(contexts, tokens) * writes
        found, (places,) = np.zeros(writes.shape, np.float32), writes.ravel().nonzero()
        contexts = contexts.repeat(len(tokens), 1)
        tokens = tokens[None].repeat(len(tokens), 0)
        found.put(places, gain(contexts.take(places), tokens.take(places)))
        return found


def viterbi(xp: ModuleType, transitions: Array) -> Array:
    """The [time, batch] states of the best path from state 0, by [from, to, time, batch] scores.

    Neighbouring steps are joined in pairs, then those in pairs, and so on. So the number of
    operations grows with the logarithm of the time, and that number decides the cost of a sentence.
    """
    *pair, time, batch = transitions.shape
    steps = 1 << (time - 1).bit_length()
    levels = []
    joined = _full(xp, (*pair, steps, batch), 0, transitions)
    joined[:, :, :time] = transitions
    while joined.shape[2] > 1:
        levels.append(joined[:, :, None, ::2] + joined[:, :, 1::2])  # From, through, to.
        joined = xp.amax(levels[-1], axis=1)
    last = joined[0, :, 0].argmax(0)
    states = _full(xp, (steps + 1, batch), 0, last)  # Before the first step, and after each.
    states[-1] = last
    times = _arange(xp, steps, last)[:, None]
    rows = _arange(xp, batch, last)
    for level, ways in reversed(list(enumerate(levels))):
        ends = states[:: 2 << level]
        through = ways[ends[:-1], :, ends[1:], times[: len(ends) - 1], rows]
        states[1 << level :: 2 << level] = through.argmax(2)
    return states[1 : time + 1]


def _arange(xp: ModuleType, count: int, like: Array) -> Array:
    return np.arange(count) if xp is np else xp.arange(count, device=like.device)


def _full(xp: ModuleType, shape: tuple[int, ...], value: int, like: Array) -> Array:
    return np.full(shape, value, like.dtype) if xp is np else like.new_full(shape, value)


def _transposed(values: Array) -> Array:
    """With the axes reversed, in memory too."""
    return values.swapaxes(0, -1).flatten().reshape(values.shape[::-1])


def _shifted(xp: ModuleType, values: Array, first: int) -> Array:
    """[..., time, batch] values, one step later."""
    shifted = xp.empty_like(values)
    shifted[..., 0, :] = first
    shifted[..., 1:, :] = values[..., :-1, :]
    return shifted
