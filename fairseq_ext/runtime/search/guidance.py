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

from fairseq_ext.runtime.search.ngrams import Array, NgramModel
from fairseq_ext.tokenization.special_ids import EOS, PAD

CANDIDATES = 4
"""The tokens that a position may choose from."""
WEIGHT = 0.3
"""Of the n-grams against the student, by default."""
MARGIN = 5.0
"""A candidate must be within so many nats of its position's best."""
_CONTEXT = 2  # The tokens of context before a text's first.

# The first axis of what `_surrounding_tokens` returns.
_BEFORE = 0
_CURRENT = 1
_AFTER = 2


class Chosen(NamedTuple):
    """One token for each position, and its score: both [batch, width]."""

    tokens: Array
    scores: Array


class Candidates(NamedTuple):
    """Each position's best few tokens, best first, with scores: both [batch, width, candidates]."""

    tokens: Array
    scores: Array

    def first(self) -> Chosen:
        """Return the student's own choice."""
        return Chosen(self.tokens[..., 0], self.scores[..., 0])


class Guide(NamedTuple):
    """A student's n-grams, and what tells the tokens that they must leave alone."""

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
        """Return the guide with `convert` applied to each of its arrays."""
        return self._replace(
            ngrams=self.ngrams.converted(convert),
            has_digit=convert(self.has_digit),
            is_capital=convert(self.is_capital),
            namesakes=convert(self.namesakes),
        )

    def save(self, path: Path) -> None:
        np.savez(
            path,
            **self.ngrams._asdict(),
            bonus=self.bonus,
            has_digit=self.has_digit,
            is_capital=self.is_capital,
            namesakes=self.namesakes,
        )

    @classmethod
    def load(cls, path: Path) -> "Guide":
        with np.load(path) as saved:
            ngrams = NgramModel(
                size=int(saved["size"]),
                keys=saved["keys"],
                log_probs=saved["log_probs"],
                backoffs=saved["backoffs"],
                moduli=saved["moduli"],
                indices=saved["indices"],
            )
            return cls(
                ngrams=ngrams,
                bonus=float(saved["bonus"]),
                has_digit=saved["has_digit"],
                is_capital=saved["is_capital"],
                namesakes=saved["namesakes"],
            )

    def search(
        self, xp: ModuleType, weight: float, sources: Array, candidates: Array, scores: Array
    ) -> Chosen:
        """Choose the path through the candidates that the student and the n-grams like best.

        Args:
            weight: of the n-grams against the student.
            sources: [batch, source] tokens.
            candidates: [batch, width, candidates] tokens, the student's best first.
            scores: the same shape; log-probabilities, or those plus a constant for each position.
        """
        sources = _reverse_axes(sources)
        candidates = _reverse_axes(candidates)
        scores = _reverse_axes(scores)
        transitions = self._score_transitions(xp, weight, sources, candidates, scores)
        path = viterbi(xp, transitions)

        width, batch = path.shape
        positions = _arange(xp, width, path)
        rows = _arange(xp, batch, path)[:, None]
        on_path = (path.T, positions, rows)
        return Chosen(candidates[on_path], scores[on_path])

    def _score_transitions(
        self, xp: ModuleType, weight: float, sources: Array, candidates: Array, scores: Array
    ) -> Array:
        """Score each candidate after each of the position before: [from, to, width, batch].

        A path's text further back than one position is taken to be the student's own. So all
        look-ups are done at once, and the search needs one state a candidate.

        Args:
            sources: [source, batch]
            candidates, scores: [candidates, width, batch]
        """
        previous = _one_step_later(xp, candidates, first=EOS)
        is_token = candidates > PAD  # Neither a blank nor padding.
        # Whether a candidate adds to the text, after the student's own choice at the step before.
        is_new = is_token & (candidates != previous[0])
        surrounding = _surrounding_tokens(xp, candidates[0], is_new[0])
        is_barred = self._bar_candidates(xp, sources, candidates, scores, surrounding)
        is_free = ~is_barred

        # The key of the two tokens that the text ends in: before each position, after each of its
        # candidates, and then before the next position again.
        size = self.ngrams.size
        start_key = EOS * size + EOS
        own_keys = surrounding[_BEFORE] * size + surrounding[_CURRENT]
        keys_before = _one_step_later(xp, own_keys, first=start_key)
        extended_keys = keys_before % size * size + candidates
        keys_after = xp.where(is_new, extended_keys, keys_before) * is_free  # 0 if barred.
        contexts = _one_step_later(xp, keys_after, first=start_key)[:, None]

        is_no_repeat = candidates != previous[:, None]
        writes = is_token & is_free & (contexts > 0) & is_no_repeat
        gains = self._ngram_gains(xp, weight, contexts, candidates, writes)
        return xp.where(is_barred, -np.inf, scores) + gains

    def _bar_candidates(
        self, xp: ModuleType, sources: Array, candidates: Array, scores: Array, surrounding: Array
    ) -> Array:
        """Mark the [candidates, width, batch] that may not replace the student's own choice.

        Names and numbers are rare in any text, so they are the student's alone. A name is a token
        of the source that starts with a capital, or that follows the same token as there.
        """
        own = candidates[0]
        copyable = self.namesakes[sources]
        before_copyable = _one_step_later(xp, copyable, first=PAD)
        # These three are [source, width, batch].
        is_copy = own == copyable[:, None]
        follows_the_same = surrounding[_BEFORE] == before_copyable[:, None]
        looks_like_name = follows_the_same | self.is_capital[own]
        is_name = (is_copy & looks_like_name).any(0)

        has_digit = self.has_digit[surrounding]
        is_between_digits = has_digit[_BEFORE] & has_digit[_AFTER]
        is_number = has_digit[_CURRENT] | is_between_digits

        is_unlikely = scores < scores[0] - MARGIN
        is_barred = is_name | is_number | self.has_digit[candidates] | is_unlikely
        is_barred[0] = False
        return is_barred

    def _ngram_gains(
        self, xp: ModuleType, weight: float, contexts: Array, tokens: Array, writes: Array
    ) -> Array:
        """Return what [to, width, batch] tokens earn after [from, 1, width, batch] contexts.

        Few of the [from, to, width, batch] steps write a token, and numpy looks up only those. A
        GPU would have to wait to know which, so it looks up all.
        """

        def gain(contexts: Array, tokens: Array) -> Array:
            return weight * (self.ngrams.log_prob(xp, contexts, tokens) + self.bonus)

        if xp is not np:
            return gain(contexts, tokens) * writes

        count = len(tokens)
        (steps,) = writes.ravel().nonzero()
        step_contexts = contexts.repeat(count, axis=1).take(steps)
        step_tokens = tokens[None].repeat(count, axis=0).take(steps)
        gains = np.zeros(writes.shape, np.float32)
        gains.put(steps, gain(step_contexts, step_tokens))
        return gains


def _surrounding_tokens(xp: ModuleType, outputs: Array, is_new: Array) -> Array:
    """Return the last token of the text up to each position, with its two neighbours in the text.

    Args:
        outputs: [width, batch], with repeats and blanks.
        is_new: [width, batch], true where an output is a token of the text.

    Returns:
        [3, width, batch]: `_BEFORE`, `_CURRENT` and `_AFTER`. End-of-sentence surrounds the text.
    """
    width, batch = outputs.shape
    rows = _arange(xp, batch, outputs)
    # In `text`, place 0 takes what is no token. Then come the context, the text and one more place.
    text = _full(xp, (1 + _CONTEXT + width + 1, batch), EOS, outputs)
    last_places = is_new.cumsum(0) + _CONTEXT
    text[last_places * is_new, rows] = outputs
    offsets = _arange(xp, 3, outputs)[:, None, None] - _CURRENT
    return text[last_places + offsets, rows]


def viterbi(xp: ModuleType, transitions: Array) -> Array:
    """Return the [time, batch] states of the best path from state 0.

    Neighbouring steps are joined in pairs, then those in pairs, and so on. So the number of
    operations grows with the logarithm of the time, and that number decides the cost of a sentence.

    Args:
        transitions: [from, to, time, batch] scores.
    """
    state_count, _, time, batch = transitions.shape
    steps = 2 ** (time - 1).bit_length()  # The next power of two.
    joined = _full(xp, (state_count, state_count, steps, batch), 0, transitions)
    joined[:, :, :time] = transitions

    # Upwards: join the steps, and keep the score of each way through a pair.
    levels = []
    while joined.shape[2] > 1:
        first_steps = joined[:, :, None, ::2]
        second_steps = joined[:, :, 1::2]
        ways = first_steps + second_steps  # [from, through, to, pairs, batch]
        levels.append(ways)
        joined = xp.amax(ways, axis=1)

    # Downwards: with both ends of a pair known, find the state in its middle.
    last_state = joined[0, :, 0].argmax(0)
    states = _full(xp, (steps + 1, batch), 0, last_state)  # Before the first step, and after each.
    states[-1] = last_state
    pair_numbers = _arange(xp, steps, last_state)[:, None]
    rows = _arange(xp, batch, last_state)
    span = steps  # The steps that a pair covers.
    for ways in reversed(levels):
        ends = states[::span]
        pairs = pair_numbers[: steps // span]
        through = ways[ends[:-1], :, ends[1:], pairs, rows]  # [pairs, batch, through]
        states[span // 2 :: span] = through.argmax(2)
        span //= 2
    return states[1 : time + 1]


def _arange(xp: ModuleType, count: int, like: Array) -> Array:
    return np.arange(count) if xp is np else xp.arange(count, device=like.device)


def _full(xp: ModuleType, shape: tuple[int, ...], value: int, like: Array) -> Array:
    return np.full(shape, value, like.dtype) if xp is np else like.new_full(shape, value)


def _reverse_axes(values: Array) -> Array:
    """Reverse two or three axes, in memory too."""
    reversed_shape = values.shape[::-1]
    return values.swapaxes(0, -1).flatten().reshape(reversed_shape)


def _one_step_later(xp: ModuleType, values: Array, first: int) -> Array:
    """Shift [..., time, batch] values by one step, and put `first` before them."""
    shifted = xp.empty_like(values)
    shifted[..., 0, :] = first
    shifted[..., 1:, :] = values[..., :-1, :]
    return shifted
