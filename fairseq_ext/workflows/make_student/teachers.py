"""The kinds of teacher, and the stages that lead from each to a distilled folder."""

import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.commands import SplitTextSettings, split_into_folder
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.source_text import SPLITS
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import digest_files
from fairseq_ext.hf.commands import ImportHfSettings, import_hf_model
from fairseq_ext.hf.model_files import fingerprint, working_files
from fairseq_ext.hf.pretrained import is_checkpoint
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.hf.translators.weights import FAMILIES
from fairseq_ext.nat.commands.distill import DistillSettings, distill_folder
from fairseq_ext.nat.commands.prepare import (
    VOCAB_SIZE,
    PrepareSettings,
    flags_describing_teacher,
    prepare_folder,
)
from fairseq_ext.nat.commands.translate_hf import TranslateHfSettings, translate_splits
from fairseq_ext.nat.commands.trim import TrimSettings, trim_folder
from fairseq_ext.nat.teacher.loading import teacher_vocabularies
from fairseq_ext.nat.teacher.model import Teacher, build_teacher
from fairseq_ext.nat.teacher.text_teacher import TextTeacher
from fairseq_ext.nat.teacher.trimming import TRIMMED_SIZE, can_trim
from fairseq_ext.tokenization.languages import check_direction
from fairseq_ext.workflows.commands import Commands, Inputs
from fairseq_ext.workflows.make_student.hardware import Hardware
from fairseq_ext.workflows.make_student.preview import (
    MAX_TOKENS,
    show_translations,
    translate_sample,
)
from fairseq_ext.workflows.make_student.settings import MakeStudentSettings
from fairseq_ext.workflows.make_student.student import FROM_NOTHING, Student
from fairseq_ext.workflows.stages import Recipe

logger = logging.getLogger(__name__)


class Distilled(NamedTuple):
    """A prepared folder with a teacher's translations, and that teacher."""

    data: Path
    stage: str
    """The stage that has finished the folder."""
    teacher: Path | None = None
    """A checkpoint with the folder's dictionaries. A teacher by text has none."""
    teacher_dict: Path | None = None
    hf_teacher: str | Path | None = None
    """A teacher by text."""


class GivenTeacher(ABC):
    """A teacher as the user has given it. Making one checks all that is quick to check."""

    def __init__(
        self, settings: MakeStudentSettings, hardware: Hardware, source_lang: str, target_lang: str
    ) -> None:
        self._settings = settings
        self._hardware = hardware
        self.source_lang = source_lang
        self.target_lang = target_lang

    def try_out(self, commands: Commands, sentences: list[str]) -> None:
        """Try the user's flags for training, and show the translations of some sentences once."""
        if self._settings.train_flags:
            self._try_building_student()

        def show() -> None:
            show_translations(sentences, self._translate(sentences))

        decisive = [self._digest, self.source_lang, self.target_lang, self._settings.prefix]
        commands.run([], Recipe([*decisive, *sentences]), show, name="preview")

    @abstractmethod
    def distill(self, commands: Commands, text: Path) -> Distilled:
        """Have the teacher translate the text into a prepared folder. `try_out` comes first."""

    @abstractmethod
    def _translate(self, sentences: list[str]) -> list[str]: ...

    @abstractmethod
    def _try_building_student(self) -> None: ...

    @cached_property
    @abstractmethod
    def _digest(self) -> str:
        """A digest of all that decides what the teacher writes."""

    def _screened_inputs(self, after: str) -> Inputs:
        """Make the inputs of a command that drops translations. Only one flag changes which."""
        keeps_copies = self._settings.screening.keep_copies
        return Inputs([after], "with copies" if keeps_copies else "")


def open_teacher(settings: MakeStudentSettings, hardware: Hardware) -> GivenTeacher:
    """Find out which kind of teacher the settings name, and check what is quick to check."""
    asks_for_text = settings.by_text or settings.prefix is not None
    if is_checkpoint(settings.teacher):
        if asks_for_text:
            raise InputError("--by-text and --prefix are for a Hugging Face translator")
        return _FairseqTeacher(settings, hardware)

    _check_is_no_save_dir(Path(settings.teacher))
    flags = flags_describing_teacher(settings.tokenizer_config, settings.teacher_dict)
    if flags:
        raise InputError(f"{flags[0]} is for a fairseq checkpoint; '{settings.teacher}' is none")
    translator = _load_translator(settings)
    direction = translator.direction
    if asks_for_text or translator.config.model_type not in FAMILIES:
        return _TeacherByText(settings, hardware, direction.source_lang, direction.target_lang)
    return _ImportedTeacher(settings, hardware, direction.source_lang, direction.target_lang)


class _CheckpointTeacher(GivenTeacher):
    """A teacher with a fairseq checkpoint, which the student starts from and is verified by."""

    _checkpoint: Path
    _can_trim = True

    @abstractmethod
    def _load(self) -> tuple[Teacher, Vocabularies]: ...

    @abstractmethod
    def _prepare_inputs(self, text: Path) -> Inputs: ...

    def _try_building_student(self) -> None:
        teacher, vocabularies = self._load()
        student = Student.from_teacher(teacher, self._checkpoint, self._settings.teacher_dict)
        student.try_building(self._settings, self._hardware, vocabularies)

    def _translate(self, sentences: list[str]) -> list[str]:
        placement = self._hardware.placement
        teacher, vocabularies = self._load()
        tokenizer = vocabularies.tokenizer(self._settings.tokenizer_config)
        return translate_sample(teacher, tokenizer, sentences, placement, self._settings.beam)

    def distill(self, commands: Commands, text: Path) -> Distilled:
        data = self._settings.out / "data"
        self._prepare(commands, text, data)
        self._add_translations(commands, data)

        folder = PreparedFolder(data)
        size = self._settings.vocab_size or TRIMMED_SIZE
        largest = max(len(folder.source_dictionary), len(folder.target_dictionary))
        if self._can_trim and largest > size:
            return self._trim(commands, data, size)
        return Distilled(data, "distill", self._checkpoint, self._settings.teacher_dict)

    def _prepare(self, commands: Commands, text: Path, data: Path) -> None:
        preparing = PrepareSettings(
            text=text,
            source_lang=self.source_lang,
            target_lang=self.target_lang,
            teacher=self._checkpoint,
            teacher_dict=self._settings.teacher_dict,
            tokenizer_config=self._settings.tokenizer_config,
            join_lines=self._settings.join_lines,
            out=data,
        )
        commands.create("data", prepare_folder, preparing, self._prepare_inputs(text))

    def _add_translations(self, commands: Commands, data: Path) -> None:
        hardware = self._hardware
        distilling = DistillSettings(
            data,
            teacher=[self._checkpoint],
            teacher_dict=self._settings.teacher_dict,
            beam=self._settings.beam,
            ctranslate2="auto",
            screening=self._settings.screening,
            cpu=hardware.cpu,
            fp16=hardware.fp16,
            bf16=hardware.bf16,
        )
        if hardware.cpu:
            distilling = replace(distilling, max_tokens=MAX_TOKENS)
        commands.add_to_folder(
            "distill",
            distill_folder,
            distilling,
            self._screened_inputs(after="data"),
            neutral=("screening", "cpu", "fp16", "bf16", "max_tokens"),
            gpus=hardware.gpus,
        )

    def _trim(self, commands: Commands, data: Path, size: int) -> Distilled:
        trimmed = self._settings.out / "trimmed"
        trimming = TrimSettings(
            data,
            teacher=self._checkpoint,
            teacher_dict=self._settings.teacher_dict,
            tokenizer_config=self._settings.tokenizer_config,
            vocab_size=size,
            out=trimmed,
        )
        commands.create("trimmed", trim_folder, trimming, Inputs(["distill"]))
        return Distilled(trimmed, "trimmed", teacher=trimmed / "model.pt")


class _FairseqTeacher(_CheckpointTeacher):
    """A checkpoint of the user's own."""

    def __init__(self, settings: MakeStudentSettings, hardware: Hardware) -> None:
        self._checkpoint = Path(settings.teacher)
        teacher, vocabularies = _load_checkpoint(
            self._checkpoint, settings.source_lang, settings.target_lang, settings.teacher_dict
        )
        super().__init__(settings, hardware, vocabularies.source_lang, vocabularies.target_lang)
        self._can_trim = can_trim(teacher)
        self._files = [self._checkpoint, *vocabularies.files]
        subword_model = vocabularies.tokenizer(settings.tokenizer_config).subwords.path
        if subword_model:
            self._files.append(subword_model)

    def _load(self) -> tuple[Teacher, Vocabularies]:
        settings = self._settings
        return _load_checkpoint(
            self._checkpoint, settings.source_lang, settings.target_lang, settings.teacher_dict
        )

    @cached_property
    def _digest(self) -> str:
        return digest_files(self._files)

    def _prepare_inputs(self, text: Path) -> Inputs:
        return Inputs(contents=digest_files([text]) + self._digest)


class _ImportedTeacher(_CheckpointTeacher):
    """A Hugging Face model of a family that `import-hf` converts to a checkpoint."""

    def __init__(
        self, settings: MakeStudentSettings, hardware: Hardware, source_lang: str, target_lang: str
    ) -> None:
        super().__init__(settings, hardware, source_lang, target_lang)
        self._checkpoint = settings.out / "teacher" / "model.pt"

    @cached_property
    def _digest(self) -> str:
        return fingerprint(self._settings.teacher, working_files)

    def try_out(self, commands: Commands, sentences: list[str]) -> None:
        name = self._settings.teacher
        importing = ImportHfSettings(
            _model_argument(name),
            source_lang=self.source_lang,
            target_lang=self.target_lang,
            out=self._checkpoint.parent,
        )
        inputs = _model_inputs(name, self._digest, after=[])
        commands.create("teacher", import_hf_model, importing, inputs)
        super().try_out(commands, sentences)

    def _load(self) -> tuple[Teacher, Vocabularies]:
        return _load_checkpoint(self._checkpoint, self.source_lang, self.target_lang, None)

    def _prepare_inputs(self, text: Path) -> Inputs:
        return Inputs(["teacher"], digest_files([text]))


class _TeacherByText(GivenTeacher):
    """A Hugging Face model that gives the student only its translations."""

    @property
    def _model(self) -> str | Path:
        return _model_argument(self._settings.teacher)

    @cached_property
    def _digest(self) -> str:
        return fingerprint(self._settings.teacher, working_files)

    def _try_building_student(self) -> None:
        FROM_NOTHING.try_building(self._settings, self._hardware, None)

    def _translate(self, sentences: list[str]) -> list[str]:
        device = self._hardware.placement.device
        translator = _load_translator(self._settings)
        translator.model.to(device)
        return TextTeacher(translator, self._settings.beam, MAX_TOKENS).translate(sentences)

    def distill(self, commands: Commands, text: Path) -> Distilled:
        logger.info("'%s' teaches by its text alone, so it cannot verify the student", self._model)
        splits = self._settings.out / "text"
        data = self._settings.out / "data"
        self._split_text(commands, text, splits)
        self._translate_splits(commands, splits)
        self._prepare(commands, splits, data)
        return Distilled(data, "data", hf_teacher=self._model)

    def _split_text(self, commands: Commands, text: Path, splits: Path) -> None:
        splitting = SplitTextSettings(
            text, source_lang=self.source_lang, join_lines=self._settings.join_lines, out=splits
        )
        commands.create("text", split_into_folder, splitting, Inputs(contents=digest_files([text])))

    def _translate_splits(self, commands: Commands, splits: Path) -> None:
        translating = TranslateHfSettings(
            self._model,
            splits,
            source_lang=self.source_lang,
            target_lang=self.target_lang,
            prefix=self._settings.prefix,
            beam=self._settings.beam,
            screening=self._settings.screening,
            cpu=self._hardware.cpu,
        )
        commands.add_to_folder(
            "translate",
            translate_splits,
            translating,
            _model_inputs(self._settings.teacher, self._digest, after=["text"]),
            outputs=[f"text/{split}.{self.target_lang}" for split in SPLITS],
            neutral=("screening", "cpu"),
            gpus=self._hardware.gpus,
        )

    def _prepare(self, commands: Commands, splits: Path, data: Path) -> None:
        preparing = PrepareSettings(
            source_lang=self.source_lang,
            target_lang=self.target_lang,
            train=splits / "train",
            valid=splits / "valid",
            test=splits / "test",
            distilled=True,
            vocab_size=self._settings.vocab_size or VOCAB_SIZE,
            out=data,
            screening=self._settings.screening,
            trust_order=True,
        )
        inputs = self._screened_inputs(after="translate")
        neutral = ("screening", "trust_order")
        commands.create("data", prepare_folder, preparing, inputs, neutral)


def _model_argument(name: str) -> str | Path:
    """Name a Hugging Face model to a command. A folder is a `Path`, so its place redoes nothing."""
    return Path(name) if Path(name).is_dir() else name


def _model_inputs(name: str, digest: str, after: list[str]) -> Inputs:
    """Make the inputs of a command that reads a Hugging Face model, whose digest is given."""
    with_all_files = fingerprint(name)
    return Inputs(after, digest, in_format_1=Inputs(after, with_all_files))


def _load_translator(settings: MakeStudentSettings) -> EncoderDecoder:
    return EncoderDecoder(
        settings.teacher, settings.source_lang, settings.target_lang, settings.prefix
    )


def _load_checkpoint(
    path: Path, source_lang: str | None, target_lang: str | None, teacher_dict: Path | None
) -> tuple[Teacher, Vocabularies]:
    checkpoint = Checkpoint(path)
    vocabularies = teacher_vocabularies(checkpoint, source_lang, target_lang, teacher_dict)
    check_direction(vocabularies.source_lang, vocabularies.target_lang)
    teacher = build_teacher(
        checkpoint, vocabularies.source_dictionary, vocabularies.target_dictionary
    )
    return teacher, vocabularies


def _check_is_no_save_dir(folder: Path) -> None:
    """Refuse the folder of a fairseq training, whose user meant one of its checkpoints."""
    checkpoint = max(folder.glob("*.pt"), default=None)
    if checkpoint and not any(folder.glob("*config.json")):
        raise InputError(
            f"{folder} is no Hugging Face model; name a checkpoint, such as {checkpoint}"
        )
