"""Cutting a line into sentences, and a sentence that is too long into halves."""

import re
from collections.abc import Iterator

from fairseq_ext.errors import InputError
from fairseq_ext.runtime.text.ordinals import expose_final_numerals, is_ordinal
from fairseq_ext.runtime.text.spans import Role, Span, SpanFinder, blank_out
from fairseq_ext.runtime.text.words import Range, has_letters, is_spaced
from fairseq_ext.tokenization.languages import has_sentence_spaces, short_code

CLAUSE_MARKS = ",;:，、；：،؛"

TERMINATORS = "…。！？।॥؟۔።։"
_QUOTES = re.compile(r"""["“”„«»()「」『』（）]|(?<!\w)['‘’]|['‘’](?!\w)""")
_IDEOGRAPH_OR_KANA = "[\u3040-\u30ff\u3400-\u9fff]"
_CUTS = (
    rf"(?<=[{CLAUSE_MARKS}])(?:\s+|(?<![,;:])|(?={_IDEOGRAPH_OR_KANA}))|\s+(?=[–—-]\s)",
    r"\s+",
    r"(?<!\0)|(?!\0)",
)
_SHORTEST_HALF = 0.15


class Kept(str):
    """Text between sentences, which is not translated."""


class Splitter:
    """Without `by_sentence`, only tabs and the tags of blocks end a sentence."""

    def __init__(self, finder: SpanFinder, languages: tuple[str, str], by_sentence: bool) -> None:
        self._finder = finder
        self._language = short_code(languages[0])
        self._space = Kept(" " if has_sentence_spaces(languages[1]) else "")
        self._segment = None
        if by_sentence:
            try:
                from sentencex import segment
            except ModuleNotFoundError:
                raise InputError(
                    "splitting text into sentences needs sentencex; run `pip install sentencex`, "
                    "or give --no-split for text with one sentence a line"
                ) from None
            self._segment = segment

    def split(self, line: str) -> Iterator[str]:
        """The sentences of a line, and as `Kept` what is to stand around them."""
        spans = self._finder.find(line)
        inner = list[Span]()
        done = 0
        for span in [*spans, Span(len(line), len(line), Role.BREAK)]:
            if span.role is not Role.BREAK:
                inner.append(span._replace(start=span.start - done, end=span.end - done))
                continue
            yield from self._split_block(line[done : span.start], inner)
            yield Kept(line[span.start : span.end])
            inner = []
            done = span.end

    def halve(self, sentence: str) -> tuple[str, Kept, str] | None:
        """Cut nearest to the middle: at a clause mark, else at a space, else between characters."""
        ranges = [span[:2] for span in self._finder.find(sentence, numbers=True)]
        shape = blank_out(sentence, ranges, "\0")
        shape = blank_out(shape, self._spaces_after_ordinals(sentence), "\0")
        size = len(sentence)
        for pattern, margin in zip(_CUTS, (_SHORTEST_HALF * size, 0, 0), strict=True):
            cuts = (cut.span() for cut in re.finditer(pattern, shape))
            if inner := [(a, b) for a, b in cuts if margin < a and b < size - margin]:
                start, end = min(inner, key=lambda cut: abs(sum(cut) - size))
                is_within_word = start == end and _is_one_word(sentence[start - 1 : end + 1])
                joint = Kept("") if is_within_word else self._space
                return sentence[:start], joint, sentence[end:]
        return None

    def _spaces_after_ordinals(self, text: str) -> list[Range]:
        spaces = re.finditer(r"(?<=\.)\s+", text)
        return [space.span() for space in spaces if is_ordinal(self._language, text, space.start())]

    def _split_block(self, text: str, spans: list[Span]) -> Iterator[str]:
        if not has_letters(blank_out(text, [span[:2] for span in spans], " ")):
            yield Kept(text)
            return
        done = len(text) - len(text.lstrip())
        last = len(text.rstrip())
        yield Kept(text[:done])
        for start, end, joint in self._boundaries(text, spans):
            if done < start and end < last:
                yield text[done:start]
                yield joint
                done = end
        yield text[done:last]
        yield Kept(text[last:])

    def _boundaries(self, text: str, spans: list[Span]) -> Iterator[tuple[int, int, Kept]]:
        """Yield the start and end of each gap between sentences, and its form in the translation.

        The library sees each span as a word or as space. Nor does it see quotes and brackets,
        within which it would not split, though a model loses sentences there too.
        """
        if self._segment is None:
            return
        shape = bare = unmarked = text
        if spans:
            marks = [s[:2] for s in spans if text[s.start] not in TERMINATORS]
            shape = blank_out(text, marks, "\0")
            words = blank_out(shape, [s[:2] for s in spans if s.role is Role.WORD], "X")
            bare = words.replace("\0", " ")
            unmarked = blank_out(text, [s[:2] for s in spans if s.role is not Role.WORD], " ")
        bare = expose_final_numerals(self._language, _QUOTES.sub(" ", bare))
        position = 0
        openers = {span.start for span in spans if span.role is Role.OPEN}
        # Before 1.0, the library gives a generator, whose last sentence may be blank.
        sentences = [found for found in self._segment(self._language, bare) if found.strip()]
        for sentence in sentences[:-1]:
            position = bare.index(sentence, position)
            start = end = position + len(sentence.rstrip())
            position += len(sentence)
            while bare[end : end + 1].isspace():
                end += 1
            if bare[end : end + 1].islower() and shape[start:end].strip():
                continue  # "Is it?" he asked.
            if is_ordinal(self._language, unmarked, start):
                continue
            spaces = [space.span() for space in re.finditer(r"\s+", shape[start:end])]
            if spaces:
                yield start + spaces[-1][0], start + spaces[-1][1], self._space
                continue
            opening = (i for i in range(start, end) if i in openers or text[i] in "“「『（(")
            cut = next(opening, end)
            around = text[max(start - 2, 0) : start] + bare[end : end + 1]
            may_be_code = around.isascii() and around.endswith(".", 0, -1)  # As `file.Name` is.
            yield cut, cut, Kept("") if may_be_code else self._space


def _is_one_word(pair: str) -> bool:
    """Whether two characters that touch would also touch in a language with spaces."""
    return all(character.isascii() or is_spaced(character) for character in pair)
