"""The subwords and dictionaries of a new folder, and encoding its text with them."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fairseq.data import Dictionary

from fairseq_ext.data.dictionaries import dictionary_text, load_dictionary
from fairseq_ext.data.subwords import train_sentencepiece
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import name_lines
from fairseq_ext.runtime.subwords import SENTENCEPIECE, SentencePieces, Subwords
from fairseq_ext.runtime.tokenizer import Tokenizer, describe_unknown, encode
from fairseq_ext.runtime.tokenizer_config import TokenizerConfig

logger = logging.getLogger(__name__)

_MAX_UNKNOWN_SHARE = 0.2
_MOST_CHARACTERS = 500  # Web text has thousands of strays, which would each take a subword.

TrainingLines = Callable[[str, tuple[int, ...]], Iterator[str]]
"""From the name of a step, and sides that are 0 for the source and 1 for the target, to text."""


class Side(NamedTuple):
    dictionary: Dictionary
    cutter: Subwords | Tokenizer

    def encode(
        self, lines: Iterable[str], file: Path, strict: bool, is_target: bool
    ) -> Iterator[list[int]]:
        cutter = self.cutter
        sentences = _cut_checked(cutter, lines, file, is_target)
        subwords = cutter.subwords if isinstance(cutter, Tokenizer) else cutter
        return encode_checked(self.dictionary, sentences, file, strict, subwords)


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
            sides, files = self._copy(self.teacher, folder), self.teacher.files
        else:
            pieces = self._pieces(folder / SENTENCEPIECE, lines)
            sides = [Side(dictionary, pieces) for dictionary in self._dictionaries(pieces, lines)]
            files = [self.dictionary] * 2 if self.dictionary else []
        for side, lang in enumerate(languages):
            copy = folder / f"dict.{lang}.txt"
            if files:
                copy.write_text(dictionary_text(files[side]) + "\n", "utf-8")
            else:
                sides[side].dictionary.save(str(copy))
        return sides

    def _copy(self, teacher: Vocabularies, folder: Path) -> list[Side]:
        reader, writer = teacher.tokenizer(self.config), teacher.target_tokenizer(self.config)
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
    if strict and lacking > _MAX_UNKNOWN_SHARE * total:
        message = describe_unknown(lacking, total, file)
        raise InputError(f"{message}; the two do not use the same subwords")
    if unknown:
        logger.warning(describe_unknown(unknown, total, file))


def _cut_checked(
    pieces: Subwords | Tokenizer, lines: Iterable[str], file: Path, is_target: bool
) -> Iterator[list[str]]:
    """Cut lines into subwords. Report the blank ones, and the targets that this changes."""
    blank, changed = [], []
    for number, line in enumerate(lines, 1):
        sentence = pieces.cut(line)
        if not line:
            blank.append(number)
        elif is_target and pieces.join(sentence) != line:
            changed.append(number)
        yield sentence
    if blank:
        logger.warning("%s is blank at %s", file, name_lines(blank))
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
    dictionary, counts = Dictionary(), Counter(chain.from_iterable(sentences))
    characters = set("".join(counts))
    unseen = (piece for piece in vocabulary if is_joint or characters.issuperset(piece))
    for piece, count in (dict.fromkeys(unseen, 0) | counts).items():
        dictionary.add_symbol(piece, count)
    dictionary.finalize()
    return dictionary
