"""The subword model and dictionaries of a new folder: a teacher's, given ones, or learnt ones."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fairseq.data import Dictionary
from tqdm import tqdm

from fairseq_ext.data import subword_learner
from fairseq_ext.data.encoders import Encoder
from fairseq_ext.data.vocabularies import (
    Vocabularies,
    build_tokenizer,
    load_dictionary,
    read_dictionary_text,
)
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line
from fairseq_ext.runtime.text.spelling import Typography
from fairseq_ext.tokenization.subwords import SENTENCEPIECE, SentencePieces
from fairseq_ext.tokenization.tokenizer import TokenizerConfig

_MAX_CHARACTERS = 500
"""Past this many, the rarest are spelt in bytes. Web text has thousands of strays, which would each
take a subword."""
_TOO_MANY_CHARACTERS = re.compile(r"required_chars\. \d+ vs (?P<needed>\d+)")
"""Part of sentencepiece's message for a vocabulary that is smaller than the alphabet."""


@dataclass
class TrainingText:
    """The text to learn from. It is read anew for each `step`, which names a progress bar."""

    read_sources: Callable[[], Iterator[str]]
    read_targets: Callable[[], Iterator[str]]
    size: int

    def sources(self, step: str) -> Iterator[str]:
        """Yield the sources in straight quotes, as they are going to be read."""
        typography = Typography()
        for line in tqdm(self.read_sources(), step, self.size, unit=" lines"):
            yield clean_line(typography.apply(line))

    def targets(self, step: str) -> Iterator[str]:
        yield from tqdm(self.read_targets(), step, self.size, unit=" lines")

    def both_sides(self, step: str) -> Iterator[str]:
        yield from self.sources(step)
        yield from self.targets(step)


class Encoders(NamedTuple):
    source: Encoder
    target: Encoder


@dataclass
class VocabularyOptions:
    """The subword model and the joint dictionary to use. What is None is learnt from the text."""

    sentencepiece: Path | None
    dictionary: Path | None
    size: int
    """The most subwords to learn."""
    separate: bool = False
    """Learn a dictionary for each language, in place of a joint one."""
    teacher: Vocabularies | None = None
    """If given, its subword models and dictionaries are copied, and nothing is learnt."""
    config: TokenizerConfig = field(default_factory=TokenizerConfig)
    """How the teacher's text was cut."""

    def check(self) -> None:
        """Refuse options that contradict each other, before any work is done."""
        if self.dictionary and not self.sentencepiece:
            raise InputError("--dict needs the --sentencepiece model whose subwords it lists")
        if self.dictionary and self.separate:
            raise InputError("--dict is a joint dictionary; leave out --separate-dictionaries")
        if self.teacher:
            self.teacher.tokenizer(self.config)  # This fails if the flags do not suit the teacher.


def write_vocabulary(
    options: VocabularyOptions, folder: Path, languages: tuple[str, str], text: TrainingText
) -> Encoders:
    """Put the subword models and the two dictionaries into a folder, and return their encoders."""
    source_lang, target_lang = languages
    source_file = folder / f"dict.{source_lang}.txt"
    target_file = folder / f"dict.{target_lang}.txt"
    if options.teacher:
        encoders = _copy_teacher_subwords(options.teacher, options.config, folder)
        teacher_source_file, teacher_target_file = options.teacher.files
        _copy_dictionary(teacher_source_file, source_file)
        _copy_dictionary(teacher_target_file, target_file)
        return encoders

    subwords = _write_sentencepiece(options, folder / SENTENCEPIECE, text)
    if options.dictionary:
        source = target = load_dictionary(options.dictionary)
        subwords.check_dictionary(source.symbols)
        _copy_dictionary(options.dictionary, source_file)
        _copy_dictionary(options.dictionary, target_file)
    else:
        source, target = _learn_dictionaries(subwords, text, options.separate)
        source.save(str(source_file))
        target.save(str(target_file))
    source_tokenizer = build_tokenizer(subwords, source, target, (source_lang, target_lang))
    target_tokenizer = build_tokenizer(subwords, target, source, (target_lang, source_lang))
    return Encoders(Encoder(source, source_tokenizer), Encoder(target, target_tokenizer))


def _copy_dictionary(original: Path, copy: Path) -> None:
    copy.write_text(read_dictionary_text(original) + "\n", "utf-8")


def _copy_teacher_subwords(
    teacher: Vocabularies, config: TokenizerConfig, folder: Path
) -> Encoders:
    """Copy a teacher's subword models into the folder, and return the teacher's encoders."""
    source = Encoder(teacher.source_dictionary, teacher.tokenizer(config))
    target = Encoder(teacher.target_dictionary, teacher.target_tokenizer(config))
    originals = {file.name: file for file in teacher.subword_files}
    subwords = source.tokenizer.subwords
    if subwords.path:  # A flag may name one that lies elsewhere.
        originals[subwords.stored_as] = subwords.path
    for name, original in originals.items():
        shutil.copyfile(original, folder / name)
    return Encoders(source, target)


def _write_sentencepiece(
    options: VocabularyOptions, path: Path, text: TrainingText
) -> SentencePieces:
    """Copy the given subword model to `path`, or else learn one there."""
    if options.sentencepiece:
        subwords = SentencePieces(options.sentencepiece)
        shutil.copyfile(options.sentencepiece, path)
        return subwords
    characters: set[str] = set()
    for line in text.both_sides("counting characters"):
        characters.update(line)
    with_bytes = len(characters) > _MAX_CHARACTERS
    model = train_sentencepiece(text.both_sides("learning subwords"), options.size, with_bytes)
    path.write_bytes(model)
    return SentencePieces(path)


def _learn_dictionaries(
    subwords: SentencePieces, text: TrainingText, separate: bool
) -> tuple[Dictionary, Dictionary]:
    """Learn the source's and the target's dictionary, which are one unless they are `separate`."""
    step = "counting subwords"
    if separate:
        source = _learn_dictionary(subwords, text.sources(step), is_joint=False)
        target = _learn_dictionary(subwords, text.targets(step), is_joint=False)
        return source, target
    joint = _learn_dictionary(subwords, text.both_sides(step), is_joint=True)
    return joint, joint


def _learn_dictionary(subwords: SentencePieces, lines: Iterable[str], is_joint: bool) -> Dictionary:
    """Build a dictionary of the lines' subwords, and of the model's others with a count of 0.

    New text may be cut into subwords that the training text never is. One language's own dictionary
    takes only those that are written in its characters.
    """
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(subwords.cut(line))
    characters = set("".join(counts))

    dictionary = Dictionary()
    for subword in subwords.vocabulary():
        if is_joint or characters.issuperset(subword):
            dictionary.add_symbol(subword, 0)
    for subword, count in counts.items():
        dictionary.add_symbol(subword, count)
    dictionary.finalize()
    return dictionary


def train_sentencepiece(lines: Iterable[str], vocab_size: int, with_bytes: bool = False) -> bytes:
    """Learn a BPE model of at most `vocab_size` subwords. It changes no character of a clean line.

    `with_bytes`, the rarest characters get no subword, and are spelt in bytes.
    """
    command = [sys.executable, subword_learner.__file__, str(vocab_size)]
    if with_bytes:
        command.append("bytes")
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        log = Path(scratch, "log")
        with model.open("wb") as output, log.open("wb") as errors:
            learner = subprocess.Popen(
                command, cwd=scratch, stdin=subprocess.PIPE, stdout=output, stderr=errors
            )
        try:
            assert learner.stdin is not None
            with suppress(BrokenPipeError), learner.stdin:  # Its log then says why it has ended.
                learner.stdin.writelines(f"{line}\n".encode() for line in lines)
            status = learner.wait()
        finally:
            learner.kill()
            learner.wait()
        if status != 0:
            raise _learning_error(vocab_size, status, log.read_text("utf-8", "replace"))
        return model.read_bytes()


def _learning_error(vocab_size: int, status: int, log: str) -> InputError:
    """Explain why the learner has failed, from the last line of its log."""
    cause = log.strip().split("\n")[-1]
    too_many = _TOO_MANY_CHARACTERS.search(cause)
    if too_many:
        return InputError(
            f"--vocab-size {vocab_size} has no room for the text's distinct characters; they alone "
            f"need {too_many['needed']}, so give well over that"
        )
    if not cause:
        cause = f"the learner was stopped by signal {-status}; is memory short?"
    return InputError(f"cannot learn --vocab-size {vocab_size} subwords from this text: {cause}")
