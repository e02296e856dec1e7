"""Turning a file's lines into rows of tokens, with a report of what is lost on the way.

In all these functions, `file` names the text in messages. `strict` refuses a text of which the
dictionary lacks very many subwords.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

from fairseq.data import Dictionary

from fairseq_ext.errors import InputError
from fairseq_ext.files.display import name_lines
from fairseq_ext.runtime.text.source import Source, SourceReader
from fairseq_ext.tokenization.special_ids import UNK
from fairseq_ext.tokenization.subwords import Subwords
from fairseq_ext.tokenization.tokenizer import Tokenizer, describe_unknown, encode_subwords

logger = logging.getLogger(__name__)

_MAX_LACKING_SHARE = 0.2


@dataclass
class Encoder:
    """One language's way from raw text to tokens."""

    dictionary: Dictionary
    tokenizer: Tokenizer
    """The tokenizer of the direction in which this language is the source."""

    def encode_targets(self, lines: Iterable[str], file: Path, strict: bool) -> Iterator[list[int]]:
        """Encode targets as they are written."""
        sentences = self._cut_targets(_warn_of_blanks(lines, file), file)
        return encode_sentences(self.dictionary, sentences, file, strict, self.tokenizer.subwords)

    def encode_paired_sources(
        self, lines: Iterable[str], targets: Iterable[str] | None, file: Path, strict: bool
    ) -> Iterator[list[int]]:
        """Encode sources whose translations are, or will be, made from the text as it is written.

        They are respelt as by `translate`, but keep what their `targets` have too.
        """
        if targets is None:
            targets = repeat("")
        reader = SourceReader(self.tokenizer)
        pairs = zip(_warn_of_blanks(lines, file), targets, strict=False)
        sources = (reader.read_paired(line, target) for line, target in pairs)
        return self._source_rows(sources, file, strict)

    def encode_lone_sources(
        self, lines: Iterable[str], file: Path, strict: bool
    ) -> Iterator[list[int]]:
        """Encode sources that can be translated only from the tokens that are stored.

        They are read just as by `translate`, so they also get stand-ins and lose their markup.
        """
        reader = SourceReader(self.tokenizer)
        sources = (reader.read_sentence(line) for line in _warn_of_blanks(lines, file))
        return self._source_rows(sources, file, strict)

    def _cut_targets(self, lines: Iterable[str], file: Path) -> Iterator[list[str]]:
        """Cut lines into subwords, and report those that this changes."""
        changed = []
        for number, line in enumerate(lines, 1):
            sentence = self.tokenizer.cut(line)
            if self.tokenizer.join(sentence) != line:
                changed.append(number)
            yield sentence
        if changed:
            logger.warning(
                "the subword model rewrites characters of %s at %s, so no model can write those",
                file,
                name_lines(changed),
            )

    def _source_rows(
        self, sources: Iterable[Source], file: Path, strict: bool
    ) -> Iterator[list[int]]:
        """Yield the sources' tokens, and in the end report the unknown ones."""
        coverage = _Coverage()
        for source in sources:
            subwords = source.cut
            if source.marks:  # Else stand-ins would hide that a whole text cannot be read.
                taken_out = " ".join(mark.text for mark in source.marks)
                subwords = subwords + self.tokenizer.cut(taken_out)
            coverage.total += len(subwords)
            if subwords != source.subwords or UNK in source.tokens:
                coverage.lacking += self.tokenizer.encode(subwords).count(UNK)
                coverage.unknown += source.tokens.count(UNK)
            yield source.tokens
        coverage.report(file, strict)


def encode_sentences(
    dictionary: Dictionary,
    sentences: Iterable[list[str]],
    file: Path,
    strict: bool = True,
    subword_model: Subwords | None = None,
) -> Iterator[list[int]]:
    """Encode sentences that are already cut, and in the end report the unknown tokens.

    With a `subword_model`, a subword that the dictionary lacks is cut into those that it has.
    """
    coverage = _Coverage()
    unk = dictionary.unk()
    for sentence in sentences:
        row = encode_subwords(dictionary.indices, sentence)
        coverage.total += len(sentence)
        coverage.lacking += row.count(unk)
        if subword_model and unk in row:
            finer = subword_model.split_unknown(sentence, dictionary.indices)
            row = encode_subwords(dictionary.indices, finer)
        coverage.unknown += row.count(unk)
        yield row
    coverage.report(file, strict)


@dataclass
class _Coverage:
    """How well a dictionary covers the subwords of a text."""

    total: int = 0
    lacking: int = 0
    """The subwords that the dictionary lacks."""
    unknown: int = 0
    """The unknown tokens that remain, once those have been cut further."""

    def report(self, file: Path, strict: bool) -> None:
        if strict and self.lacking > _MAX_LACKING_SHARE * self.total:
            finding = describe_unknown(self.lacking, self.total, file)
            raise InputError(f"{finding}; the two do not use the same subwords")
        if self.unknown:
            logger.warning(describe_unknown(self.unknown, self.total, file))


def _warn_of_blanks(lines: Iterable[str], file: Path) -> Iterator[str]:
    """Pass lines on, and in the end name the blank ones."""
    blank = []
    for number, line in enumerate(lines, 1):
        if not line:
            blank.append(number)
        yield line
    if blank:
        logger.warning("%s is blank at %s", file, name_lines(blank))
