"""Cutting a text in any script into the words that the loop rule counts."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

# Thai and Lao, Tibetan, Burmese, Khmer, kana, and Chinese characters.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U000323af"
)
# Accents and vowel signs, which Python does not count as letters.
_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0dff"
# Every kind of word has a greatest length, so that one without end is a loop too.
_WORD = re.compile(
    rf"""
    [{_UNSPACED}]                                               # one such character
    | (?P<number>\d{{1,4}})
    | (?:[^\W\d_{_UNSPACED}]|[{_MARKS}]){{1,16}}                # letters
    | (?P<rule>[-=_*\#~.+/·—\u2500-\u259f])(?P=rule){{0,99}}    # a ruler
    | (?P<sign>\S)(?P=sign){{0,3}}                              # any other sign
    | \n{{4}}                                                   # blank lines
    """,
    re.VERBOSE,
)
RULING_SIGNS = r"!-/:-@\[-`{-~·–—\u2500-\u259f"
"""For a character class: the signs of ASCII, dashes, and those that draw boxes and bars."""
WRITING = re.compile(rf"[{_UNSPACED}]+|[^\W\d_](?:[^\W\d_]|[{_MARKS}])+")
"""Finds a word of a language, which a number, a sign or a lone letter is not."""


@dataclass(slots=True)
class Word:
    """The characters of a word. Two words are the same if their keys are equal."""

    start: int
    end: int
    key: Hashable
    number: int | None = None


class Span(NamedTuple):
    """The characters from `start` up to, but not including, `end`."""

    start: int
    end: int


def split_words(text: str, start: int = 0, end: int | None = None) -> Iterator[Word]:
    """Yield the words, numbers and signs of the text, or of the part from `start` to `end`."""
    if end is None:
        end = len(text)
    for match in _WORD.finditer(text, start, end):
        kind = match.lastgroup
        # The key of a ruler or of a repeated sign is that one sign, so its length does not count.
        key = match[kind] if kind else match[0]
        number = int(key) if kind == "number" else None
        yield Word(match.start(), match.end(), key, number)
