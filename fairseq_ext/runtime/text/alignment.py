"""Word alignment: which source word each word of a translation came from.

A fertility model copies each source token to known output positions. But its decoder shifts words
by a place or two, and further where the languages differ in order. So each source word in turn is
hidden, and the sentence is decoded again under the same copies. A target word belongs to the
source word without which it becomes least likely, with a preference for the one it was copied from.
"""

from typing import NamedTuple

import numpy as np

from fairseq_ext.runtime.search.hypothesis import Hypothesis
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.tokenization.special_ids import UNK

_DECAY = 0.5
"""How fast a link weakens with each source token between its word and the copied one."""
_FLOOR = 1.0  # Nats. Where hiding changes little, the copies decide.
_UNLIKE = 0.01  # The weight of a link between punctuation and a word.
_SHARPNESS = 4
_BALANCING_ROUNDS = 10
_RELUCTANCE = 0.3  # How clearly a further word must lean to a run, to become part of it.
_MOST_ROWS = 32  # In a longer sentence, words that far apart are hidden together.


class Evidence(NamedTuple):
    strengths: np.ndarray
    """[source words, target words], above 0. Each column sums to 1."""
    scores: np.ndarray
    """[target], the student's log-probabilities of the tokens, end-of-sentence included."""


def weigh_links(
    search: Search,
    tokens: list[int],
    hypothesis: Hypothesis,
    source_words: np.ndarray,
    target_words: np.ndarray,
    unlike: np.ndarray,
) -> Evidence:
    """
    Args:
        tokens: the source, with its end-of-sentence.
        source_words, target_words: [words, tokens before end-of-sentence], true where they overlap.
        unlike: [source words, target words], true where just one of the two is punctuation.
    """
    count = min(len(source_words), _MOST_ROWS)
    row_of = 1 + np.arange(len(source_words)) % count
    sources = np.tile(tokens, (1 + count, 1))
    word, token = source_words.nonzero()
    sources[row_of[word], token] = UNK
    scores = search.rescore(sources, hypothesis)
    drops = np.maximum(scores[0] - scores[row_of], 0)[:, :-1]  # [source words, target tokens]

    first = source_words.argmax(axis=1)[:, None]
    last = first + np.maximum(source_words.sum(axis=1, keepdims=True) - 1, 0)
    copied = hypothesis.copied[:-1]
    distances = np.maximum(np.maximum(first - copied, copied - last), 0)
    by_token = (drops + _FLOOR) / (1 + _DECAY * distances)
    strengths = np.stack([by_token[:, own].max(axis=1, initial=1e-6) for own in target_words], 1)
    return Evidence(_balanced(strengths * np.where(unlike, _UNLIKE, 1)), scores[0])


def _balanced(strengths: np.ndarray) -> np.ndarray:
    """Sinkhorn's scaling. An article depends on its noun too, which must not take both words."""
    strengths = strengths**_SHARPNESS
    for _ in range(_BALANCING_ROUNDS):
        strengths /= strengths.sum(axis=1, keepdims=True)
        strengths /= strengths.sum(axis=0)
    return strengths


def best_gap(strengths: np.ndarray, gap: int) -> int:
    """The place between target words that fewest links cross from a place between source words."""
    if gap in (0, len(strengths)):
        return strengths.shape[1] if gap else 0
    leaning = _leaning(strengths, np.arange(len(strengths)) < gap)
    return int(np.concatenate([[0], leaning.cumsum()]).argmax())


def best_run(strengths: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """The run of target words that translates a run of source words."""
    words = np.arange(len(strengths))
    inside = (start <= words) & (words < end)
    leaning = _leaning(strengths, inside)
    core = int((strengths[inside].max(axis=0) * (1 + leaning)).argmax())
    before, after = (
        int(np.concatenate([[0], (side - _RELUCTANCE).cumsum()]).argmax())
        for side in (leaning[:core][::-1], leaning[core + 1 :])
    )
    return core - before, core + 1 + after


def _leaning(strengths: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """For each target word, from -1 to 1: how much more it owes to the chosen source words."""
    ours, others = (strengths[side].max(axis=0, initial=0) for side in (chosen, ~chosen))
    return (ours - others) / (ours + others)
