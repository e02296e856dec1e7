"""Where tags, emoji and other signs go between the words of a translation.

A *gap* is a place between words: gap `i` lies before word `i`, and the last after all words.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fairseq_ext.runtime.text.alignment import best_gap, best_run
from fairseq_ext.runtime.text.source import Mark
from fairseq_ext.runtime.text.spans import Role

# Within a gap, marks that close come first and those that open come last.
_RANK_IN_GAP = {Role.CLOSE: 0, Role.JOIN: 1, Role.ALONE: 1, Role.BREAK: 1, Role.OPEN: 2}


class Place(NamedTuple):
    """Where a mark is among the source's words. The two counts differ for one within a word."""

    words_ended: int
    words_started: int


class _Pairing(NamedTuple):
    """How some marks open and close each other, by their indices."""

    pairs: set[tuple[int, int]]
    unpaired_tags: list[int]


def place_marks(
    marks: list[Mark],
    places: list[Place],
    source_words: int,
    target_words: int,
    find_strengths: Callable[[], np.ndarray],
) -> list[list[Mark]]:
    """Deal marks out to the gaps of a translation, and return those of each gap.

    A pair goes around the translation of the words that it held. If pairs would then cross, all
    marks keep the order of the source, so that they are as balanced as they were.

    Args:
        places: one for each mark.
        find_strengths: gives the links' strengths, [source words, target words]. That takes a pass
            of the model, so it is not called if all marks are at the sentence's edges.
    """
    strengths = cache(find_strengths)
    source_order = list(range(len(marks)))
    pairing = _pair_up(marks, source_order)

    gaps: dict[int, int] = {}
    for opener, closer in pairing.pairs:
        start = places[opener].words_ended
        end = places[closer].words_started
        holds_everything = start == 0 and end == source_words
        if start < end and not holds_everything:
            gaps[opener], gaps[closer] = best_run(strengths(), start, end)
    for index, place in enumerate(places):
        if index in gaps:
            continue
        if place.words_started == 0:
            gaps[index] = 0
        elif place.words_started == source_words:
            gaps[index] = target_words
        else:
            gaps[index] = best_gap(strengths(), place.words_started)

    order = sorted(source_order, key=lambda index: (gaps[index], _RANK_IN_GAP[marks[index].role]))
    if _pair_up(marks, order) != pairing:
        order = source_order
        for index in source_order[1:]:
            gaps[index] = max(gaps[index], gaps[index - 1])

    placed: list[list[Mark]] = [[] for _ in range(target_words + 1)]
    for index in order:
        placed[gaps[index]].append(marks[index])
    return placed


def write_gap(marks: list[Mark], space: str, next_word: str, next_is_span: bool) -> str:
    """Write the marks of a gap, and the `space` that the model put there."""
    text = ""
    follows_opener = False
    for mark in marks:
        if mark.role is Role.ALONE:
            if not follows_opener:
                text += " "
            if next_is_span or next_word[:1].isalnum():
                space = " "
        elif mark.role is Role.OPEN:
            text += space
            space = ""
        elif mark.role is Role.JOIN:
            space = ""
        text += mark.text
        follows_opener = mark.role is Role.OPEN
    return text + space


def _pair_up(marks: list[Mark], order: list[int]) -> _Pairing:
    """Find which marks open and close each other, when they come in this order."""
    pairs = set()
    unpaired: list[int] = []
    for index in order:
        mark = marks[index]
        if mark.role is Role.OPEN:
            unpaired.append(index)
        elif mark.role is Role.CLOSE:
            opener = _find_opener(marks, unpaired, mark.name)
            if opener is None:
                unpaired.append(index)
            else:
                pairs.add((opener, index))
                unpaired.remove(opener)
    return _Pairing(pairs, [index for index in unpaired if marks[index].is_tag])


def _find_opener(marks: list[Mark], unpaired: list[int], name: str) -> int | None:
    """Find the latest unpaired mark that opens `name`, unless another tag stands in the way."""
    for index in reversed(unpaired):
        mark = marks[index]
        if mark.role is Role.OPEN and mark.name == name:
            return index
        if mark.is_tag:
            return None
    return None
