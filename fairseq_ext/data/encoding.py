"""The subwords and dictionaries of a new folder, and encoding its text with them."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

from fairseq.data import Dictionary

from fairseq_ext.data.dictionaries import dictionary_text, load_dictionary
from fairseq_ext.data.subwords import train_sentencepiece
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line, name_lines
from fairseq_ext.runtime.text.source import Source, SourceReader
from fairseq_ext.runtime.text.spelling import Typography
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.tokenization.special_ids import UNK
from fairseq_ext.tokenization.subwords import SENTENCEPIECE, SentencePieces, Subwords
from fairseq_ext.tokenization.tokenizer import Tokenizer, describe_unknown, encode

logger = logging.getLogger(__name__)

_MAX_UNKNOWN_SHARE = 0.2
_MOST_CHARACTERS = 500  # Web text has thousands of strays, which would each take a subword.

TrainingLines = Callable[[str, tuple[int, ...]], Iterator[str]]
"""From the name of a step, and sides that are 0 for the source and 1 for the target, to text."""


class Side(NamedTuple):
    dictionary: Dictionary
    tokenizer: Tokenizer
    """That of the direction in which this side is the source."""

    def encode(
        self,
        lines: Iterable[str],
        file: Path,
        strict: bool,
        is_target: bool,
        targets: Iterable[str] | None = None,
        is_alone: bool = False,
    ) -> Iterator[list[int]]:
        """Encode targets as they are written, and sources as `translate` reads them.

        Args:
            file: its name is for messages.
            strict: whether to refuse text of which the dictionary lacks very many pieces.
            targets: the sources' translations, if they have any yet.
            is_alone: whether the sources can be translated only from the tokens that are stored.
                Then they get stand-ins and lose their markup too.
        """
        tokenizer = self.tokenizer
        lines = _reporting_blanks(lines, file)
        if is_target:
            sentences = _cut_targets(tokenizer, lines, file)
            return encode_checked(self.dictionary, sentences, file, strict, tokenizer.subwords)
        reader = SourceReader(tokenizer)
        if is_alone:
            sources = map(reader.read, lines)
        else:
            sources = map(reader.read_paired, lines, repeat("") if targets is None else targets)
        return _source_rows(tokenizer, sources, file, strict)


@dataclass
class Vocabulary:
    """The subword model and the joint dictionary to use. What is None is learnt from the text."""

    sentencepiece: Path | None
    dictionary: Path | None
    size: int
    separate: bool = False
    """Learn a dictionary for each language, in place of a joint one."""
    teacher: Vocabularies | None = None
    """It takes the place of all those."""
    config: TokenizerConfig = field(default_factory=TokenizerConfig)
    """How the teacher's text was cut."""

    def check(self) -> None:
        if self.dictionary and not self.sentencepiece:
            raise InputError("--dict needs the --sentencepiece model whose pieces it lists")
        if self.dictionary and self.separate:
            raise InputError("--dict is a joint dictionary; leave out --separate-dictionaries")
        if self.teacher:
            self.teacher.tokenizer(self.config)

    def write(self, folder: Path, languages: tuple[str, str], lines: TrainingLines) -> list[Side]:
        """Put the subword models and the two dictionaries into the folder."""
        if self.teacher:
            sides = self._copy(self.teacher, folder)
            files = self.teacher.files
        else:
            lines = partial(_text_to_learn, lines)
            pieces = self._pieces(folder / SENTENCEPIECE, lines)
            sides = _sides(pieces, self._dictionaries(pieces, lines), languages)
            files = [self.dictionary] * 2 if self.dictionary else []
        for side, lang in enumerate(languages):
            copy = folder / f"dict.{lang}.txt"
            if files:
                copy.write_text(dictionary_text(files[side]) + "\n", "utf-8")
            else:
                sides[side].dictionary.save(str(copy))
        return sides

    def _copy(self, teacher: Vocabularies, folder: Path) -> list[Side]:
        reader = teacher.tokenizer(self.config)
        writer = teacher.target_tokenizer(self.config)
        files = {file.name: file for file in teacher.subword_files}
        if reader.subwords.path:
            files[reader.subwords.stored_as] = reader.subwords.path
        for name, file in files.items():
            shutil.copyfile(file, folder / name)
        return [Side(teacher.source_dictionary, reader), Side(teacher.target_dictionary, writer)]

    def _pieces(self, model: Path, lines: TrainingLines) -> SentencePieces:
        if self.sentencepiece:
            pieces = SentencePieces(self.sentencepiece)
            shutil.copyfile(self.sentencepiece, model)
            return pieces
        letters = len(set(chain.from_iterable(lines("counting characters", (0, 1)))))
        text = lines("learning subwords", (0, 1))
        model.write_bytes(train_sentencepiece(text, self.size, letters > _MOST_CHARACTERS))
        return SentencePieces(model)

    def _dictionaries(self, pieces: SentencePieces, lines: TrainingLines) -> list[Dictionary]:
        def learn(*sides: int) -> Dictionary:
            sentences = map(pieces.cut, lines("counting subwords", sides))
            return _build_dictionary(sentences, pieces.vocabulary(), len(sides) > 1)

        if not self.dictionary:
            return [learn(0), learn(1)] if self.separate else [learn(0, 1)] * 2
        dictionary = load_dictionary(self.dictionary)
        pieces.check_dictionary(dictionary.symbols)
        return [dictionary] * 2


def _text_to_learn(lines: TrainingLines, step: str, sides: tuple[int, ...]) -> Iterator[str]:
    """Yield the training text with its sources in straight quotes, as they are going to be read."""
    typography = Typography()
    if 0 in sides:
        yield from (clean_line(typography.apply(line)) for line in lines(step, (0,)))
    if 1 in sides:
        yield from lines(step, (1,))


def _sides(
    subwords: Subwords, dictionaries: list[Dictionary], languages: tuple[str, str]
) -> list[Side]:
    source, target = dictionaries
    reverse = languages[1], languages[0]
    reader = Tokenizer(subwords, source.symbols, target.symbols, languages, None, source.count)
    writer = Tokenizer(subwords, target.symbols, source.symbols, reverse, None, target.count)
    return [Side(source, reader), Side(target, writer)]


def encode_checked(
    dictionary: Dictionary,
    sentences: Iterable[list[str]],
    file: Path,
    strict: bool = True,
    subwords: Subwords | None = None,
) -> Iterator[list[int]]:
    """Encode a file's sentences, and report the unknown tokens. `strict` refuses very many.

    With `subwords`, a piece that the dictionary lacks is cut into those that it has.
    """
    total = lacking = unknown = 0
    for sentence in sentences:
        row = encode(dictionary.indices, sentence)
        total += len(sentence)
        lacking += row.count(dictionary.unk())
        if subwords and dictionary.unk() in row:
            row = encode(dictionary.indices, subwords.fit(sentence, dictionary.indices))
        unknown += row.count(dictionary.unk())
        yield row
    _report_unknown(total, lacking, unknown, file, strict)


def _source_rows(
    tokenizer: Tokenizer, sources: Iterable[Source], file: Path, strict: bool
) -> Iterator[list[int]]:
    """Yield the sources' tokens, and report the unknown ones as `encode_checked` does."""
    total = lacking = unknown = 0
    for source in sources:
        pieces = source.cut
        if source.marks:  # Else stand-ins would hide that a whole text cannot be read.
            pieces = pieces + tokenizer.cut(" ".join(mark.text for mark in source.marks))
        total += len(pieces)
        if pieces != source.subwords or UNK in source.tokens:
            lacking += tokenizer.encode(pieces).count(UNK)
            unknown += source.tokens.count(UNK)
        yield source.tokens
    _report_unknown(total, lacking, unknown, file, strict)


def _report_unknown(total: int, lacking: int, unknown: int, file: Path, strict: bool) -> None:
    """Of `total` pieces the dictionary lacked some, and some of those have become unknown words."""
    if strict and lacking > _MAX_UNKNOWN_SHARE * total:
        message = describe_unknown(lacking, total, file)
        raise InputError(f"{message}; the two do not use the same subwords")
    if unknown:
        logger.warning(describe_unknown(unknown, total, file))


def _reporting_blanks(lines: Iterable[str], file: Path) -> Iterator[str]:
    """Pass lines on, and in the end name the blank ones."""
    blank = []
    for number, line in enumerate(lines, 1):
        if not line:
            blank.append(number)
        yield line
    if blank:
        logger.warning("%s is blank at %s", file, name_lines(blank))


def _cut_targets(tokenizer: Tokenizer, lines: Iterable[str], file: Path) -> Iterator[list[str]]:
    """Cut lines into subwords, and report those that this changes."""
    changed = []
    for number, line in enumerate(lines, 1):
        sentence = tokenizer.cut(line)
        if tokenizer.join(sentence) != line:
            changed.append(number)
        yield sentence
    if changed:
        logger.warning(
            "the subword model rewrites characters of %s at %s, so no model can write those",
            file,
            name_lines(changed),
        )


def _build_dictionary(
    sentences: Iterable[list[str]], vocabulary: list[str], is_joint: bool
) -> Dictionary:
    """New text may be cut into pieces that the training text never is, so those come in too.

    One language's own dictionary takes the pieces that are written in its characters.
    """
    dictionary = Dictionary()
    counts = Counter(chain.from_iterable(sentences))
    characters = set("".join(counts))
    unseen = (piece for piece in vocabulary if is_joint or characters.issuperset(piece))
    for piece, count in (dict.fromkeys(unseen, 0) | counts).items():
        dictionary.add_symbol(piece, count)
    dictionary.finalize()
    return dictionary
