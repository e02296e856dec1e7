"""A sentence as the model reads it: respelled, with stand-ins for some spans and without others."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fairseq_ext.runtime.text.spans import Role, Span, SpanFinder
from fairseq_ext.runtime.text.spelling import Spelling, has_shouting
from fairseq_ext.runtime.text.words import Range, has_letters, is_spaced
from fairseq_ext.tokenization.special_ids import UNK
from fairseq_ext.tokenization.tokenizer import Tokenizer

# Models copy a lone letter or digit more surely than any other word. These are a word in few
# languages, and digits are for a span that is a number, or for a model without these letters.
_LETTERS = "JKPBXZMQ"
_DIGITS = "689"
UNKNOWN = "\ufffd"
"""The unknown word, as one character. It is the stand-in where there is no other."""


class Mark(NamedTuple):
    """A span that has been taken out of a sentence."""

    text: str
    role: Role
    name: str
    position: int
    """Where it was, in `Source.text`."""
    stand_in: str = ""
    """The character that is there in its place, if its role is `WORD`."""

    @property
    def is_tag(self) -> bool:
        return len(self.name) > 1


@dataclass(slots=True)
class Source:
    text: str
    """The sentence without its marks."""
    marks: list[Mark]
    spelled: str
    """`text` as the model knows it, character for character."""
    shouted: list[Range]
    """Where `text` is in capitals."""
    cut: list[str]
    """The subword model's own pieces, some of which the dictionary may lack."""
    subwords: list[str]
    tokens: list[int]

    @property
    def stand_ins(self) -> list[Mark]:
        return [mark for mark in self.marks if mark.stand_in]

    @property
    def has_letters(self) -> bool:
        """Of its own, and so anything to translate."""
        if not self.marks:
            return has_letters(self.text)
        return sum(map(str.isalpha, self.text)) > sum(m.stand_in.isalpha() for m in self.marks)


class SourceReader:
    """Turns a sentence into a model's input, for translating and for training alike."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.spelling = Spelling(tokenizer)
        self.finder = SpanFinder(self.spelling.lacks, tokenizer.languages[0])

    def read(self, sentence: str, numbers: bool = False, attempt: int = 0) -> Source:
        """Each `attempt` has other stand-ins. With `numbers`, long numbers get stand-ins too."""
        if self.finder.is_plain(sentence):
            return self.read_with(sentence, [])
        return self.read_with(sentence, self.finder.find(sentence, numbers), attempt)

    def read_paired(self, sentence: str, target: str = "") -> Source:
        """Read a sentence whose translation is, or will be, one of the text as it was written.

        It is respelt as by `read`, but keeps what its translation has too: protected spans, and
        capitals if the `target` is in them. A model would else learn to write those out of
        nothing. Only the signs that the model cannot read are taken out.
        """
        source = self.read_with(sentence, [])
        keep_capitals = bool(source.shouted) and has_shouting(target)
        signs = []
        if UNK in source.tokens:
            signs = [span for span in self.finder.find(sentence) if self._is_lost(sentence, span)]
        if keep_capitals or signs:
            return self.read_with(sentence, signs, keep_capitals=keep_capitals)
        return source

    def _is_lost(self, sentence: str, span: Span) -> bool:
        """Tell whether a span is no word, and holds a character that the model cannot read."""
        return span.role is not Role.WORD and self.spelling.lacks(sentence[span.start : span.end])

    def read_with(
        self, sentence: str, spans: list[Span], attempt: int = 0, keep_capitals: bool = False
    ) -> Source:
        """Read a sentence without these spans, or with stand-ins for them."""
        text, marks = self._take_out(sentence, spans, attempt)
        spelled, shouted = self.spelling.respell(text, keep_capitals)
        for mark in marks:
            if mark.stand_in:
                spelled = spelled[: mark.position] + mark.stand_in + spelled[mark.position + 1 :]
        cut = self._tokenizer.cut(spelled)
        subwords = cut
        tokens = self._tokenizer.encode(cut)
        if UNK in tokens:
            subwords = self._tokenizer.fit(cut)
            tokens = self._tokenizer.encode(subwords)
        return Source(text, marks, spelled, shouted, cut, subwords, tokens)

    def _take_out(self, sentence: str, spans: list[Span], attempt: int) -> tuple[str, list[Mark]]:
        visible = self.spelling.typography.visible
        if not spans:
            return " ".join(visible(sentence).split()), []
        ends = [0, *(s.end for s in spans)]
        starts = [*(s.start for s in spans), len(sentence)]
        gaps = [visible(sentence[a:b]) for a, b in zip(ends, starts, strict=True)]
        free = self._free_stand_ins(" ".join(gaps), attempt)
        used = Counter[str]()
        text = " ".join(gaps[0].split())
        marks = []
        is_apart = gaps[0][-1:].isspace()
        must_part = False

        def add(words: str) -> None:
            """Append them, after a space if one is due."""
            nonlocal text, is_apart, must_part
            touches = must_part and is_spaced(text[-1:]) and is_spaced(words[0])
            text += " " * bool(text and (is_apart or touches)) + words
            is_apart = must_part = False

        for span, gap in zip(spans, gaps[1:], strict=True):
            own = sentence[span.start : span.end]
            stand_in = ""
            if span.role is Role.WORD:
                stand_in = min(free[_is_number(own)], key=used.__getitem__, default=UNKNOWN)
                used[stand_in] += 1
                must_part = True
                add(stand_in)
            position = len(text) - len(stand_in)
            marks.append(Mark(own, span.role, span.name, position, stand_in))
            must_part = must_part or not marks[-1].is_tag
            # The space before an emoji is none before the full stop that follows it.
            is_apart = gap[:1].isspace() or (is_apart and gap[:1] not in tuple(".,;:!?"))
            if words := " ".join(gap.split()):
                add(words)
                is_apart = gap[-1].isspace()
        return text, marks

    def _free_stand_ins(self, text: str, attempt: int) -> tuple[list[str], list[str]]:
        """Those that are not in the text, for a word and for a number. Each attempt turns them."""
        taken = set(re.findall(r"\d|(?<![^\W_])\w(?![^\W_])", f"{text} {text.swapcase()}"))
        free = ([c for c in kind if c not in taken] for kind in self._stand_ins)
        letters, digits = (kind[attempt:] + kind[:attempt] for kind in free)
        return letters + digits, digits + letters

    @cached_property
    def _stand_ins(self) -> list[list[str]]:
        """The letters and the digits that the model can both read and write."""
        letters = _LETTERS.lower() if self.spelling.is_caseless else _LETTERS
        written = set("".join(self._tokenizer.target[UNK + 1 :]))
        return [
            [c for c in kind if c in written and self._tokenizer.knows(c)]
            for kind in (letters, _DIGITS)
        ]


def _is_number(span: str) -> bool:
    return not has_letters(span) and any(map(str.isdecimal, span))
