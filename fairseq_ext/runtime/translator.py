"""Raw text in, raw text out."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TypedDict

from fairseq_ext.errors import InputError
from fairseq_ext.files.read_ahead import read_ahead
from fairseq_ext.files.text import check_text
from fairseq_ext.runtime.batching import in_batches
from fairseq_ext.runtime.forking import delaying_forks
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.runtime.text.pipeline import Part, Pipeline, Sentence, SentenceDetails
from fairseq_ext.runtime.text.sentences import Kept
from fairseq_ext.tokenization.tokenizer import Tokenizer

_LINE_BREAK = re.compile(r"(\r?\n)")
_STRAY_BREAK = re.compile(r"[\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class LineDetails(TypedDict):
    translation: str
    sentences: list[SentenceDetails]


class TextTranslator:
    """`fairseq_ext.Translator` loads its two parts."""

    def __init__(self, tokenizer: Tokenizer, search: Search, split: bool) -> None:
        self._tokenizer = tokenizer
        self._search = search
        self._pipeline = Pipeline(tokenizer, search, split)

    def translate(
        self, lines: Iterable[str], *, max_tokens: int = 2048, workers: int = 1
    ) -> list[str]:
        """One translation for each line, in order. `stream` has the details."""
        return list(self.stream(lines, max_tokens=max_tokens, workers=workers))

    def stream(
        self,
        lines: Iterable[str],
        *,
        max_tokens: int = 2048,
        buffer_size: int = 2000,
        workers: int = 1,
    ) -> Iterator[str]:
        """Yield one translation for each line, in order, reading `buffer_size` lines ahead.

        A line may hold several sentences, tags, placeholders and line breaks. Its own line ending
        is dropped. From an open pipe, each line is answered without waiting for the next.

        Sentences of like length share a batch of up to `max_tokens` subwords. `workers` batches are
        decoded at a time, each with the threads that `OMP_NUM_THREADS` sets.
        """
        for parts in self._translate(lines, max_tokens, buffer_size, workers):
            yield self._write(parts)

    def details(
        self,
        lines: Iterable[str],
        *,
        max_tokens: int = 2048,
        buffer_size: int = 2000,
        workers: int = 1,
    ) -> Iterator[LineDetails]:
        """As `stream`, but yield what `--json` prints: each line's translation, and its sentences
        with their scores and word alignments."""
        for parts in self._translate(lines, max_tokens, buffer_size, workers):
            yield self._describe(parts)

    @delaying_forks
    def _write(self, parts: list[Part]) -> str:
        write = self._pipeline.write
        return "".join(part if isinstance(part, Kept) else write(part) for part in parts)

    @delaying_forks
    def _describe(self, parts: list[Part]) -> LineDetails:
        texts: list[str] = []
        sentences: list[SentenceDetails] = []
        for part in parts:
            if isinstance(part, Kept):
                texts.append(part)
            else:
                sentence = self._pipeline.describe(part)
                texts.append(sentence["translation"])
                sentences.append(sentence)
        return {"translation": "".join(texts), "sentences": sentences}

    def _translate(
        self, lines: Iterable[str], max_tokens: int, buffer_size: int, workers: int
    ) -> Iterator[list[Part]]:
        if isinstance(lines, str):
            raise InputError("give a list of lines, not one string")
        if min(max_tokens, buffer_size, workers) < 1:
            raise InputError("max_tokens, buffer_size and workers must be at least 1")
        best = self._search.best
        group = self._search.source_width
        decode = partial(in_batches, best, max_tokens=max_tokens, workers=workers, group=group)
        end = 0
        for window in read_ahead(lines, buffer_size, self._parse):
            start = end + 1
            end = end + len(window)
            cut = [p.source.cut for parts in window for p in parts if isinstance(p, Sentence)]
            self._tokenizer.check(cut, f"lines {start} to {end}" if end > start else f"line {end}")
            with delaying_forks:
                translated = self._pipeline.translate(window, decode)
            yield from translated

    @delaying_forks
    def _parse(self, text: str, number: int) -> list[Part]:
        check_text(text, f"line {number}")
        text = unicodedata.normalize("NFC", text.removeprefix("\ufeff").removesuffix("\n"))
        if text.isprintable():  # So it has no break of any kind.
            return self._pipeline.parse(text.rstrip(" "))
        parts: list[Part] = []
        for i, line in enumerate(_LINE_BREAK.split(text)):
            if i % 2:
                parts.append(Kept(line))
            else:  # A tab at the end is an empty column, unless the line is blank.
                line = _STRAY_BREAK.sub(" ", line)
                parts += self._pipeline.parse("" if line.isspace() else line.rstrip(" "))
        return parts
