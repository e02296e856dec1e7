"""What a loop is: a stretch of 60 words in a row that brings no new pair of words."""

import re
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

LOOP_WORDS = 60
END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final")

_RECENT = 8  # A counter follows on from one of so many numbers.
_CYCLE_RUN = 16  # In a cycle, at least half of the runs of so many words are repeats.
_COUNTER = object()
# Thai and Lao, Tibetan, Burmese, Khmer, kana, and Chinese characters.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U000323af"
)
# Accents and vowel signs, which Python does not count as letters.
_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0dff"
# Every kind of word has a greatest length, so that one without end is a loop too.
_WORD = re.compile(
    rf"""[{_UNSPACED}]
    | (?P<number>\d{{1,4}})
    | (?:[^\W\d_{_UNSPACED}]|[{_MARKS}]){{1,16}}
    | (?P<rule>[-=_*\#~.+/·—\u2500-\u259f])(?P=rule){{0,99}}
    | (?P<sign>\S)(?P=sign){{0,3}}
    | \n{{4}} | [ \t]{{100}}""",
    re.VERBOSE,
)


class Word(NamedTuple):
    start: int
    end: int
    key: Hashable
    number: int | None = None


class Span(NamedTuple):
    start: int
    end: int


def words(text: str, start: int = 0, end: int | None = None) -> Iterator[Word]:
    for found in _WORD.finditer(text, start, len(text) if end is None else end):
        number = int(found["number"]) if found["number"] else None
        yield Word(*found.span(), found["rule"] or found["sign"] or found[0], number)


def passages(text: str) -> list[Span]:
    """The reasoning and the reply are read apart, since a reply may repeat its own draft."""
    found = END_OF_REASONING.search(text)
    return [Span(0, found.end()), Span(found.end(), len(text))] if found else [Span(0, len(text))]


def reply(text: str) -> str:
    """An answer without its reasoning."""
    return text[slice(*passages(text)[-1])]


def find_loops(text: str, cycles_only: bool = False) -> Iterator[Span]:
    """The characters of each loop, in time linear in the text's length."""
    for passage in passages(text):
        for start, end in stale_spans(_counted(words(text, *passage)), cycles_only):
            # A sign that comes first closes the sentence before.
            first = next((w for w in words(text, start, end) if text[w.start].isalnum()), None)
            yield Span(first.start if first else start, end)


def loop_start(text: str) -> int | None:
    """The character at which the text's first loop starts, if it has one."""
    return next((span.start for span in find_loops(text)), None)


def _counted(given: Iterable[Word]) -> Iterator[Word]:
    """A number that is one more than a recent one is a counter, and all counters are one word."""
    recent: deque[int] = deque(maxlen=_RECENT)
    for word in given:
        is_counter = word.number is not None and word.number - 1 in recent
        if word.number is not None:
            recent.append(word.number)
        yield word._replace(key=_COUNTER) if is_counter else word


def stale_spans(given: Iterable[Word], cycles_only: bool) -> Iterator[Span]:
    """Where at least `LOOP_WORDS` words in a row bring no new pair.

    A *cycle* is such a stretch that also says itself again. Right code may hold a long block twice,
    but it does not go round.
    """
    for stretch in _stretches(given):
        if len(stretch) > LOOP_WORDS and (not cycles_only or _is_cycle(stretch)):
            yield Span(stretch[0].start, stretch[-1].end)


def _stretches(given: Iterable[Word]) -> Iterator[list[Word]]:
    """The words, cut before each one that brings a new pair.

    A number also pairs with the number before it, or a grid of digits would soon run out of pairs.
    """
    seen: set[tuple[Hashable, ...]] = set()
    stretch: list[Word] = []
    last_number: Hashable = None
    for word in given:
        pairs: set[tuple[Hashable, ...]] = {(stretch[-1].key if stretch else None, word.key)}
        if word.number is not None:
            pairs.add((last_number, None, word.key))
            last_number = word.key
        if not pairs <= seen:
            yield stretch
            seen |= pairs
            stretch = []
        stretch.append(word)
    yield stretch


def _is_cycle(stretch: list[Word]) -> bool:
    keys = [word.key for word in stretch]
    runs = [tuple(keys[i : i + _CYCLE_RUN]) for i in range(len(keys) - _CYCLE_RUN + 1)]
    return 2 * len(set(runs)) <= len(runs)
