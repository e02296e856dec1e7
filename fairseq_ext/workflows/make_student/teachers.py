"""The kinds of teacher, and the commands that lead from each to a distilled folder."""

import logging
from argparse import Namespace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.cli.options import VOCAB_SIZE
from fairseq_ext.cli.screening import screening_flags
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.source_text import SPLITS
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import digest_files
from fairseq_ext.flags import flag_of, given_flags
from fairseq_ext.hf.model_files import fingerprint, working_files
from fairseq_ext.hf.pretrained import is_checkpoint
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.hf.translators.weights import FAMILIES
from fairseq_ext.nat.teacher.loading import teacher_vocabularies
from fairseq_ext.nat.teacher.model import Teacher, build_teacher
from fairseq_ext.nat.teacher.text_teacher import TextTeacher
from fairseq_ext.nat.teacher.trimming import SIZE, can_trim
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.tokenization.languages import check_direction
from fairseq_ext.workflows.commands import Commands, Inputs, Place
from fairseq_ext.workflows.make_student.hardware import Hardware
from fairseq_ext.workflows.make_student.preview import (
    MAX_TOKENS,
    show_translations,
    translate_sample,
)
from fairseq_ext.workflows.make_student.student import FROM_NOTHING, Student
from fairseq_ext.workflows.stages import Recipe

logger = logging.getLogger(__name__)


class Distilled(NamedTuple):
    data: Path
    stage: str
    """The one that has finished it."""
    teacher: Path | None
    """A checkpoint with the folder's dictionaries. A teacher by text has none."""
    teacher_flags: list[Any]
    """They name the teacher to `evaluate-mt`, and if it is a checkpoint, to any command."""
    teacher_dict: Path | None = None


class Source:
    """A teacher as the user has given it. Making one checks all that is quick to check."""

    def __init__(self, args: Namespace, hardware: Hardware) -> None:
        self._args = args
        self._hardware = hardware
        self._out = args.out
        self._name = args.teacher
        self._can_trim = True
        given = given_flags(TokenizerConfig, args)
        self._config = TokenizerConfig(**given)
        self.tokenizer_flags = [word for item in given.items() for word in _words(*item)]
        self._is_checkpoint = is_checkpoint(args.teacher)
        self._by_text = args.by_text or args.prefix is not None
        if self._is_checkpoint:
            self._checkpoint = Path(args.teacher)
            self.languages = self._check_checkpoint()
        else:
            _check_is_no_run(Path(args.teacher))
            if given or args.teacher_dict:
                flag = flag_of(next(iter(given), "teacher_dict"))
                raise InputError(f"{flag} is for a fairseq checkpoint; '{args.teacher}' is none")
            self._checkpoint = self._out / "teacher" / "model.pt"
            model = self._translator()
            self.languages = model.direction[:2]
            self._by_text |= model.config.model_type not in FAMILIES
            if Path(args.teacher).is_dir():
                self._name = Path(args.teacher)
        self._direction = ["-s", self.languages[0], "-t", self.languages[1]]

    def _translator(self) -> EncoderDecoder:
        args = self._args
        return EncoderDecoder(args.teacher, args.source_lang, args.target_lang, args.prefix)

    def _load_checkpoint(self) -> tuple[Teacher, Vocabularies]:
        args = self._args
        checkpoint = Checkpoint(self._checkpoint)
        if self._is_checkpoint:
            source = args.source_lang
            target = args.target_lang
        else:
            source, target = self.languages
        words = teacher_vocabularies(checkpoint, source, target, args.teacher_dict)
        check_direction(words.source_lang, words.target_lang)
        return build_teacher(checkpoint, words.source_dictionary, words.target_dictionary), words

    def _check_checkpoint(self) -> tuple[str, str]:
        if self._by_text:
            raise InputError("--by-text and --prefix are for a Hugging Face translator")
        teacher, words = self._load_checkpoint()
        self._can_trim = can_trim(teacher)
        self._files = [self._checkpoint, *words.files]
        if subwords := words.tokenizer(self._config).subwords.path:
            self._files.append(subwords)
        return words.source_lang, words.target_lang

    @property
    def _teacher_flags(self) -> list[Any]:
        flags: list[Any] = ["--teacher", self._checkpoint]
        if self._args.teacher_dict:
            flags += ["--teacher-dict", self._args.teacher_dict]
        return flags

    @cached_property
    def _digest(self) -> str:
        """A digest of all that decides what the teacher writes."""
        if self._is_checkpoint:
            return digest_files(self._files)
        return fingerprint(self._args.teacher, working_files)

    def _model_inputs(self, after: list[str]) -> Inputs:
        """The inputs of a command that reads the Hugging Face model."""
        return Inputs(after, self._digest, stored=Inputs(after, fingerprint(self._args.teacher)))

    def try_out(self, commands: Commands, sentences: list[str]) -> None:
        """Import the teacher if need be, try the user's flags, and show some translations once."""
        if not (self._is_checkpoint or self._by_text):
            words = ["import-hf", self._name, *self._direction, "--out", self._out / "teacher"]
            commands.make(["teacher"], words, self._model_inputs([]))
        if self._args.train_flags:
            self._rehearse()

        def show() -> None:
            show_translations(sentences, self._translate(sentences))

        recipe = Recipe([self._digest, *self.languages, self._args.prefix, *sentences])
        commands.run([], recipe, show, name="preview")

    def _rehearse(self) -> None:
        if self._by_text:
            FROM_NOTHING.rehearse(self._args, self._hardware, None)
        else:
            teacher, words = self._load_checkpoint()
            Student.of(teacher, self._teacher_flags).rehearse(self._args, self._hardware, words)

    def _translate(self, sentences: list[str]) -> list[str]:
        placement = self._hardware.placement
        beam = self._args.beam
        if self._by_text:
            translator = self._translator()
            translator.model.to(placement.device)
            return TextTeacher(translator, beam, MAX_TOKENS).translate(sentences)
        teacher, words = self._load_checkpoint()
        return translate_sample(teacher, words.tokenizer(self._config), sentences, placement, beam)

    def distill(self, commands: Commands, text: Path) -> Distilled:
        """Have the teacher translate the text. `try_out` comes first."""
        if self._by_text:
            return self._distill_text(commands, text)
        args = self._args
        data = self._out / "data"
        given = self._teacher_flags
        if self._is_checkpoint:
            inputs = Inputs(contents=digest_files([text]) + self._digest)
        else:
            inputs = Inputs(["teacher"], digest_files([text]))
        words = ["prepare", "--text", text, *self._direction, *given, *self.tokenizer_flags]
        commands.make(["data"], [*words, *_joining(args), "--out", data], inputs)

        words = ["distill", data, *given, "--beam", args.beam, "--ctranslate2", "auto"]
        neutral = [*screening_flags(args), *self._hardware.flags]
        gpus = self._hardware.gpus
        if not gpus:
            neutral += ["--max-tokens", MAX_TOKENS]
        commands.add("distill", words, _screened("data", args), neutral=neutral, gpus=gpus)
        folder = PreparedFolder(data)
        size = args.vocab_size or SIZE
        largest = max(len(folder.source_dictionary), len(folder.target_dictionary))
        if largest <= size or not self._can_trim:
            return Distilled(data, "distill", self._checkpoint, given, args.teacher_dict)

        trimmed = self._out / "trimmed"
        words = ["trim", data, *given, *self.tokenizer_flags, "--vocab-size", size]
        commands.make(["trimmed"], [*words, "--out", trimmed], Inputs(["distill"]))
        teacher = trimmed / "model.pt"
        return Distilled(trimmed, "trimmed", teacher, ["--teacher", teacher])

    def _distill_text(self, commands: Commands, text: Path) -> Distilled:
        args = self._args
        source, target = self.languages
        logger.info("'%s' teaches by its text alone, so it cannot verify the student", self._name)
        folder = self._out / "text"
        words = ["split-text", text, "-s", source, *_joining(args), "--out", folder]
        commands.make(["text"], words, Inputs(contents=digest_files([text])))

        prefix = [] if args.prefix is None else [f"--prefix={args.prefix}"]
        words = ["translate-hf", self._name, folder, *self._direction, *prefix, "--beam", args.beam]
        outputs = [f"text/{split}.{target}" for split in SPLITS]
        gpus = self._hardware.gpus
        neutral = screening_flags(args)
        if not gpus:
            neutral.append("--cpu")
        commands.add("translate", words, self._model_inputs(["text"]), outputs, neutral, gpus)

        data = self._out / "data"
        splits = [word for split in SPLITS for word in (f"--{split}", folder / split)]
        size = args.vocab_size or VOCAB_SIZE
        words = ["prepare", *self._direction, *splits, "--distilled", "--vocab-size", size]
        neutral = [*screening_flags(args), "--trust-order"]
        commands.make(["data"], [*words, "--out", data], _screened("translate", args), neutral)
        return Distilled(data, "data", None, ["--hf-teacher", self._name, *prefix])


def _screened(after: str, args: Namespace) -> Inputs:
    """The inputs of a command that drops translations. Of its flags, only one changes which."""
    return Inputs([after], "with copies" if args.keep_copies else "")


def _joining(args: Namespace) -> list[str]:
    if args.join_lines is None:
        return []
    return ["--join-lines" if args.join_lines else "--no-join-lines"]


def _check_is_no_run(folder: Path) -> None:
    found = max(folder.glob("*.pt"), default=None)
    if found and not any(folder.glob("*config.json")):
        raise InputError(f"{folder} is no Hugging Face model; name a checkpoint, such as {found}")


def _words(name: str, value: object) -> list[object]:
    if value is True:
        return [flag_of(name)]
    if name in ("bpe_codes", "sentencepiece_model"):
        return [flag_of(name), Place(value)]
    return [flag_of(name), value]
