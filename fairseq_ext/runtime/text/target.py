"""From the model's output to the finished sentence: spans and capitals go back into it."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fairseq_ext.runtime.search.hypothesis import Hypothesis
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.runtime.text.alignment import Evidence, best_gap, weigh_links
from fairseq_ext.runtime.text.markup import place_marks, write_gap
from fairseq_ext.runtime.text.source import UNKNOWN, Mark, Source
from fairseq_ext.runtime.text.spans import UNNUMBERED
from fairseq_ext.runtime.text.spelling import Spelling
from fairseq_ext.runtime.text.words import Range, find_words, is_spaced
from fairseq_ext.tokenization.special_ids import UNK
from fairseq_ext.tokenization.tokenizer import Tokenizer

_CERTAIN = 1e6
_PUNCTUATION = frozenset('.,;:!?()"“”„«»。，、；：！？')


@dataclass
class Word:
    text: str
    space: str
    """What stands before it."""
    column: int | None = None
    """Its place among the model's own words."""
    mark: Mark | None = None
    """The span that it is."""


class Target:
    """One output for a source. It is aligned only if that is needed."""

    def __init__(
        self, source: Source, hypothesis: Hypothesis, tokenizer: Tokenizer, search: Search
    ) -> None:
        self.source = source
        self.hypothesis = hypothesis
        self._tokenizer = tokenizer
        self._search = search
        self._tokens = hypothesis.tokens.tolist()[:-1]
        self.text = tokenizer.text(self._tokens, UNKNOWN)

    @property
    def faults(self) -> int:
        """How many stand-ins are missing or come too often."""
        wanted = Counter(mark.stand_in for mark in self.source.stand_ins)
        found = Counter(self.text[start:end] for start, end in self._ranges) if wanted else wanted
        return sum(abs(found[stand_in] - count) for stand_in, count in wanted.items())

    @property
    def is_finished(self) -> bool:
        return not (self.source.marks or self.source.shouted or UNKNOWN in self.text)

    @cached_property
    def evidence(self) -> Evidence:
        source = self.source
        tokenizer = self._tokenizer
        symbols = [UNKNOWN if t <= UNK else tokenizer.target[t] for t in self._tokens]
        sides = (
            (self.source_ranges, tokenizer.locate(source.subwords, source.spelled)),
            (self._ranges, tokenizer.locate(symbols, self.text)),
        )
        read, written = (_overlaps(*side) for side in sides)
        ours, theirs = (
            np.array([text[start] in _PUNCTUATION for start, _ in ranges])
            for text, ranges in ((source.text, self.source_ranges), (self.text, self._ranges))
        )
        unlike = ours[:, None] != theirs
        return weigh_links(self._search, source.tokens, self.hypothesis, read, written, unlike)

    @cached_property
    def source_ranges(self) -> list[Range]:
        places = [mark.position for mark in self.source.stand_ins]
        return _words_apart(self.source.text, places)

    def source_words(self) -> list[str]:
        marks = {mark.position: mark.text for mark in self.source.stand_ins}
        return [
            marks.get(start) or self.source.text[start:end] for start, end in self.source_ranges
        ]

    def words(self, spelling: Spelling) -> list[Word]:
        """With every stand-in's span once, and in capitals where the source is."""
        ends = [0, *(end for _, end in self._ranges)]
        words = [
            Word(self.text[start:end], self.text[ends[i] : start], i)
            for i, (start, end) in enumerate(self._ranges)
        ]
        words = self._with_spans(words)
        for word in (word for word in words if not word.mark):
            if word.text == UNKNOWN:  # The model has no word for it, so the source's stays.
                start, end = self.source_ranges[self._origin(word)]
                is_own = all(mark.position != start for mark in self.source.stand_ins)
                own = self.source.text[start:end]
                word.text = own if is_own and own.isalpha() else ""
            if self._is_shouted(word):
                word.text = spelling.capitals(word.text)
        return _tidied(words)

    def strengths(self, words: list[Word]) -> np.ndarray:
        """[source words, words]. A span is linked to itself alone."""
        found = np.full((len(self.source_ranges), len(words)), 1 / _CERTAIN)
        for i, word in enumerate(words):
            if not word.mark:
                found[:, i] = self.evidence.strengths[:, word.column]
        for i, word in enumerate(words):
            if word.mark:
                links = found[self._index(word.mark)]
                links[:] = 1 / _CERTAIN
                links[i] = _CERTAIN
        return found

    def write(self, words: list[Word]) -> str:
        """The words, with the other marks between them."""
        starts, ends = zip(*self.source_ranges, strict=True)
        marks = [mark for mark in self.source.marks if not mark.stand_in]
        # A mark within a word has a different place as the start of a run and as its end.
        places = [(bisect_right(ends, m.position), bisect_left(starts, m.position)) for m in marks]
        gaps = place_marks(marks, places, len(starts), len(words), lambda: self.strengths(words))
        parts: list[str] = []
        for between, word in zip(gaps, [*words, Word("", "")], strict=True):
            parts += write_gap(between, word.space, word.text, bool(word.mark)), word.text
        return "".join(parts).strip(" ")

    @cached_property
    def _ranges(self) -> list[Range]:
        stand_ins = "".join({mark.stand_in for mark in self.source.stand_ins})
        found = re.finditer(f"[{stand_ins}]", self.text) if stand_ins else ()
        return _words_apart(self.text, [m.start() for m in found if _is_lone(self.text, m.start())])

    def _index(self, mark: Mark) -> int:
        return bisect_left(self.source_ranges, (mark.position, 0))

    def _origin(self, word: Word) -> int:
        return int(self.evidence.strengths[:, word.column].argmax())

    def _is_shouted(self, word: Word) -> bool:
        shouted = self.source.shouted
        if not shouted or shouted == [(0, len(self.source.text))]:
            return bool(shouted)
        position = self.source_ranges[self._origin(word)][0]
        return any(start <= position < end for start, end in shouted)

    def _with_spans(self, words: list[Word]) -> list[Word]:
        missing = []
        for mark in self.source.stand_ins:
            own = [word for word in words if word.text == mark.stand_in and not word.mark]
            if not own:
                missing.append(mark)
                continue
            is_doubled = len(own) > sum(m.stand_in == mark.stand_in for m in self.source.marks)
            links = self.evidence.strengths[self._index(mark)] if is_doubled else None
            best = own[0] if links is None else max(own, key=lambda word: links[word.column])
            best.mark = mark
        stand_ins = {mark.stand_in for mark in self.source.stand_ins} - {UNKNOWN}
        for word in (word for word in words if not word.mark):
            word.text = re.sub(r"^\w$|\d+", partial(_unless_made_of, stand_ins), word.text)
        words = [word for word in words if word.text]
        for mark in missing:
            self._insert(mark, words)
        unnumbered = [mark for mark in self.source.stand_ins if re.search(UNNUMBERED, mark.text)]
        in_order = iter(unnumbered)
        for word in words:
            if word.mark:
                word.mark = next(in_order) if word.mark in unnumbered else word.mark
                word.text = word.mark.text
        return words

    def _insert(self, mark: Mark, words: list[Word]) -> None:
        """A span whose stand-in the model has not written goes beside its neighbours' words."""
        strengths = self.strengths(words)
        own = self._index(mark)
        gap = best_gap(strengths, own + (own + 1 == len(strengths)))
        if gap == len(words) > 0 and words[-1].text in ".!?。":
            gap -= 1
        words.insert(gap, Word(mark.stand_in, " ", mark=mark))
        if gap + 1 < len(words) and (gap == 0 or words[gap + 1].text[0].isalnum()):
            words[gap + 1].space = " "


def _unless_made_of(stand_ins: set[str], found: re.Match[str]) -> str:
    """A stand-in that the model has written too often must not pass for a letter or a number."""
    return "" if stand_ins.issuperset(found[0]) else found[0]


def _is_lone(text: str, position: int) -> bool:
    """Whether a character is no part of a word or number. A hyphen may tie it to one."""
    before = text[max(position - 2, 0) : position]
    after = text[position + 1 : position + 3]
    is_number = text[position].isdecimal() and (
        re.fullmatch(r"\d[.,]", before) or re.fullmatch(r"[.,]\d", after)
    )
    return not (is_spaced(before[-1:]) or is_spaced(after[:1]) or is_number)


def _words_apart(text: str, stand_ins: list[int]) -> list[Range]:
    """The words of a text, in which the characters at these positions are words of their own."""
    characters = list(text)
    for position in stand_ins:
        characters[position] = UNKNOWN
    return find_words("".join(characters))


def _overlaps(words: list[Range], subwords: list[Range]) -> np.ndarray:
    """[words, subwords] booleans."""
    ours, theirs = (np.reshape(ranges, (-1, 2)) for ranges in (words, subwords))
    return (ours[:, :1] < theirs[:, 1]) & (theirs[:, 0] < ours[:, 1:])


def _tidied(words: list[Word]) -> list[Word]:
    """Without empty words. An address or a number that a hyphen ties to a word would be another."""
    for i, word in enumerate(words):
        for j, edge in ((i - 1, word.text[:1]), (i + 1, word.text[-1:])):
            is_open = word.mark and (edge.isalpha() or edge == "/" or "/" in word.text)
            if is_open and 0 <= j < len(words) - 1 and words[j].text == "-":
                words[j].text = ""
                words[j + 1].space = " "
    words = [word for word in words if word.text]
    for word in words[:1]:
        word.space = ""
    return words
