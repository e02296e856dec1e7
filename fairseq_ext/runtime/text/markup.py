"""Where tags, emoji and other signs go between the words of a translation."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate

import numpy as np

from fairseq_ext.runtime.text.alignment import best_gap, best_run
from fairseq_ext.runtime.text.source import Mark
from fairseq_ext.runtime.text.spans import Role

_ORDER = {Role.CLOSE: 0, Role.OPEN: 2}


def place_marks(
    marks: list[Mark],
    places: list[tuple[int, int]],
    source_words: int,
    target_words: int,
    find_strengths: Callable[[], np.ndarray],
) -> list[list[Mark]]:
    """The marks before each target word, and after the last.

    A pair goes around the translation of the words that it held. If pairs would then cross, all
    marks keep the order of the source, so that they are as balanced as they were.

    Args:
        places: for each mark, the source words that end before it, and those that start before it.
        find_strengths: gives the links' strengths, [source words, target words].
    """
    strengths = cache(find_strengths)
    gaps = dict[int, int]()
    for opener, closer in _match(marks)[0]:
        start = places[opener][0]
        end = places[closer][1]
        if start < end and (start, end) != (0, source_words):
            gaps[opener], gaps[closer] = best_run(strengths(), start, end)
    for i, (_, gap) in enumerate(places):
        if i not in gaps:
            at_edge = {source_words: target_words, 0: 0}
            gaps[i] = at_edge[gap] if gap in at_edge else best_gap(strengths(), gap)

    order = sorted(gaps, key=lambda i: (gaps[i], _ORDER.get(marks[i].role, 1), i))
    if _structure(marks, order) != _structure(marks, range(len(marks))):
        order = sorted(gaps)
        gaps = dict(enumerate(accumulate((gaps[i] for i in order), max)))
    placed: list[list[Mark]] = [[] for _ in range(target_words + 1)]
    for i in order:
        placed[gaps[i]].append(marks[i])
    return placed


def write_gap(marks: list[Mark], space: str, following: str, is_span: bool) -> str:
    """The marks and the `space` that stand before the `following` word."""
    text = ""
    opened = False
    for mark in marks:
        if mark.role is Role.ALONE:
            text += " " * (not opened)
            space = " " if is_span or following[:1].isalnum() else space
        elif mark.role is Role.OPEN:
            text = text + space
            space = ""
        elif mark.role is Role.JOIN:
            space = ""
        text = text + mark.text
        opened = mark.role is Role.OPEN
    return text + space


def _match(marks: list[Mark]) -> tuple[list[tuple[int, int]], list[int]]:
    """The indices of the marks that open and close each other, and of the tags that do not."""
    pairs = []
    waiting = list[int]()
    for i, mark in enumerate(marks):
        if mark.role is Role.CLOSE:
            for opener in reversed(waiting):
                if marks[opener].role is Role.OPEN and marks[opener].name == mark.name:
                    pairs.append((opener, i))
                    waiting.remove(opener)
                    break
                if marks[opener].is_tag:
                    waiting.append(i)
                    break
            else:
                waiting.append(i)
        elif mark.role is Role.OPEN:
            waiting.append(i)
    return pairs, [i for i in waiting if marks[i].is_tag]


def _structure(marks: list[Mark], order: Iterable[int]) -> object:
    """What must not change when the marks are put in this order."""
    indices = list(order)
    pairs, unpaired = _match([marks[i] for i in indices])
    return {(indices[a], indices[b]) for a, b in pairs}, [indices[i] for i in unpaired]
