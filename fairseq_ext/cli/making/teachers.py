"""The kinds of teacher, and the commands that lead from each to a distilled folder."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.cli.options import VOCAB_SIZE
from fairseq_ext.cli.pipeline.commands import Commands
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.source_text import SPLITS
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import digest_files
from fairseq_ext.flags import flag_of, given_flags
from fairseq_ext.hf.encoder_decoder import EncoderDecoder
from fairseq_ext.hf.model_files import fingerprint
from fairseq_ext.hf.pretrained import is_checkpoint
from fairseq_ext.hf.translator_weights import FAMILIES
from fairseq_ext.languages import check_direction
from fairseq_ext.nat.teacher import build_teacher
from fairseq_ext.nat.teacher_loading import teacher_vocabularies
from fairseq_ext.nat.trimming import SIZE, can_trim
from fairseq_ext.runtime.tokenizer_config import TokenizerConfig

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

    def __init__(self, args: Namespace, gpus: int) -> None:
        self._args, self._gpus, self._out = args, gpus, args.out
        self._can_trim, self._name = True, args.teacher
        config = TokenizerConfig(**(given := given_flags(TokenizerConfig, args)))
        self.tokenizer_flags = [word for item in given.items() for word in _words(*item)]
        self._is_checkpoint = is_checkpoint(args.teacher)
        self._by_text = args.by_text or args.prefix is not None
        if self._is_checkpoint:
            self.languages = self._check_checkpoint(config)
        else:
            _check_is_no_run(Path(args.teacher))
            if given or args.teacher_dict:
                flag = flag_of(next(iter(given), "teacher_dict"))
                raise InputError(f"{flag} is for a fairseq checkpoint; '{args.teacher}' is none")
            model = EncoderDecoder(args.teacher, args.source_lang, args.target_lang, args.prefix)
            self.languages = model.direction[:2]
            self._by_text |= model.config.model_type not in FAMILIES
            self._name = Path(args.teacher) if Path(args.teacher).is_dir() else args.teacher
        self._direction = ["-s", self.languages[0], "-t", self.languages[1]]

    def _check_checkpoint(self, config: TokenizerConfig) -> tuple[str, str]:
        args = self._args
        if self._by_text:
            raise InputError("--by-text and --prefix are for a Hugging Face translator")
        checkpoint = Checkpoint(Path(args.teacher))
        languages = args.source_lang, args.target_lang
        words = teacher_vocabularies(checkpoint, *languages, args.teacher_dict)
        check_direction(words.source_lang, words.target_lang)
        teacher = build_teacher(checkpoint, words.source_dictionary, words.target_dictionary)
        self._can_trim, subwords = can_trim(teacher), words.tokenizer(config).subwords.path
        self._files = [checkpoint.path, *words.files, *filter(None, [subwords])]
        return words.source_lang, words.target_lang

    def distill(self, commands: Commands, text: Path) -> Distilled:
        if self._by_text:
            return self._distill_text(commands, text)
        args, data, after = self._args, self._out / "data", []
        contents = digest_files([text])
        if self._is_checkpoint:
            teacher, contents = Path(args.teacher), contents + digest_files(self._files)
        else:
            words = ["import-hf", self._name, *self._direction, "--out", self._out / "teacher"]
            commands.make(["teacher"], words, (), fingerprint(args.teacher))
            teacher, after = self._out / "teacher" / "model.pt", ["teacher"]
        given = ["--teacher", teacher]
        given += ["--teacher-dict", args.teacher_dict] if args.teacher_dict else []
        words = ["prepare", "--text", text, *self._direction, *given, *self.tokenizer_flags]
        commands.make(["data"], [*words, "--out", data], after, contents)

        words = ["distill", data, *given, "--beam", args.beam, "--ctranslate2", "auto"]
        placement = ["--fp16"] if self._gpus else ["--cpu", "--max-tokens", 1024]
        commands.add("distill", words, ["data"], placement=placement, gpus=self._gpus)
        folder, size = PreparedFolder(data), args.vocab_size or SIZE
        largest = max(len(folder.source_dictionary), len(folder.target_dictionary))
        if largest <= size or not self._can_trim:
            return Distilled(data, "distill", teacher, given, args.teacher_dict)

        trimmed = self._out / "trimmed"
        words = ["trim", data, *given, *self.tokenizer_flags, "--vocab-size", size]
        commands.make(["trimmed"], [*words, "--out", trimmed], ["distill"])
        teacher = trimmed / "model.pt"
        return Distilled(trimmed, "trimmed", teacher, ["--teacher", teacher])

    def _distill_text(self, commands: Commands, text: Path) -> Distilled:
        args, (source, target) = self._args, self.languages
        logger.info("'%s' teaches by its text alone, so it cannot verify the student", self._name)
        folder, data = self._out / "text", self._out / "data"
        words = ["split-text", text, "-s", source, "--out", folder]
        commands.make(["text"], words, (), digest_files([text]))

        prefix = [] if args.prefix is None else [f"--prefix={args.prefix}"]
        words = ["translate-hf", self._name, folder, *self._direction, *prefix, "--beam", args.beam]
        outputs, placement = [f"text/{s}.{target}" for s in SPLITS], ["--cpu"] * (not self._gpus)
        contents = fingerprint(args.teacher)
        commands.add("translate", words, ["text"], contents, outputs, placement, self._gpus)

        splits = [word for split in SPLITS for word in (f"--{split}", folder / split)]
        size = args.vocab_size or VOCAB_SIZE
        words = ["prepare", *self._direction, *splits, "--distilled", "--vocab-size", size]
        commands.make(["data"], [*words, "--out", data], ["translate"])
        return Distilled(data, "data", None, ["--hf-teacher", self._name, *prefix])


def _check_is_no_run(folder: Path) -> None:
    found = max(folder.glob("*.pt"), default=None)
    if found and not any(folder.glob("*config.json")):
        raise InputError(f"{folder} is no Hugging Face model; name a checkpoint, such as {found}")


def _words(name: str, value: object) -> list[object]:
    return [flag_of(name)] if value is True else [flag_of(name), value]
