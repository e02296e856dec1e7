"""The stages of a cure: import the model, measure it, train it, export it, and measure again."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fairseq_ext.chat_logs.conversations import Conversation, read_conversations
from fairseq_ext.checkpoints.placement import has_usable_gpu
from fairseq_ext.errors import InputError
from fairseq_ext.evaluate.commands.evaluate_lm import EvaluateLmSettings, evaluate_language_models
from fairseq_ext.evaluate.formats import TableRecord
from fairseq_ext.evaluate.table import Settings
from fairseq_ext.extras import require
from fairseq_ext.files.staging import staged
from fairseq_ext.files.text import find_text
from fairseq_ext.generate.generation import ANSWER_LENGTH
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.model import ARCHITECTURE
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.hf.commands import (
    ExportHfSettings,
    ImportHfSettings,
    export_hf_model,
    import_hf_model,
)
from fairseq_ext.hf.model_files import fingerprint
from fairseq_ext.hf.pretrained import check_causal, check_decoder_only, load_config, load_model
from fairseq_ext.ops.loops import RULE_NGRAM
from fairseq_ext.workflows.command_line import Place, Word
from fairseq_ext.workflows.commands import SAVES, Commands, Inputs, working_in
from fairseq_ext.workflows.cure.prompts import hold_out, make_copying_tests
from fairseq_ext.workflows.cure.summary import RIVALS, CureTables, describe_looping
from fairseq_ext.workflows.stages import Recipe
from fairseq_ext.workflows.training_flags import TrainingFlags

logger = logging.getLogger(__name__)

_WARMUP_UPDATES = 10
_COPY_LENGTH = 100
"""The most tokens of an answer in a test of copying."""
_RATE_WITHOUT_LORA = 2e-5
"""Usual for fine-tuning all the weights, and not tuned here."""
_TRAINING = (
    f"--task chat --arch {ARCHITECTURE} --criterion unlikelihood_seq --lora-rank 16 --batch-size 8 "
    "--optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 --lr 5e-4 "
    "--lr-scheduler polynomial_decay --fast-cpu --distributed-world-size 1 --disable-validation "
    "--save-interval-updates 8 --keep-interval-updates 1 --no-epoch-checkpoints"
)
_OUTPUTS = (
    "prompts",
    "data",
    "before.json",
    SAVES,
    "model",
    "adapter",
    "report.json",
    "report.html",
    "sentences.json",
    "sentences.html",
    "passages.json",
    "passages.html",
)


@dataclass(frozen=True, kw_only=True)
class CureSettings:
    """The arguments of `fairseq-ext cure`."""

    model: str
    """A name on the hub, or a folder."""
    prompts: Path
    out: Path
    test: Path | None = None
    sentences: Path | None = None
    max_update: int = 186
    continuation_length: int = ANSWER_LENGTH
    train_flags: list[str] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    cpu: bool = False
    fp16: bool = False
    bf16: bool = False
    user_dir: Path | None = None


class CureResult(NamedTuple):
    tables: CureTables
    model: Path
    adapter: Path | None
    """None if all the weights were trained."""
    page: Path
    """The report, with the answers side by side."""


def cure_model(settings: CureSettings) -> CureResult:
    """Cure a chat model of looping, and measure it. Stages that were done before are skipped.

    All that can be checked quickly is checked before the folder is made.
    """
    require("peft", "hf")
    require("matplotlib", "report")
    require("jinja2", "report")
    if settings.continuation_length <= RULE_NGRAM:
        raise InputError(
            f"--continuation-length must be above {RULE_NGRAM}, the length of a repeat"
        )
    if not settings.cpu and torch.cuda.is_available() and not has_usable_gpu():
        settings = replace(settings, cpu=True)  # Or else fairseq-train would take that card.
    flags = _training_flags(settings)
    check_decoder_only(load_config(settings.model), settings.model)
    prompts = _read_prompts(settings)
    check_causal(load_model(settings.model, "auto"), settings.model)

    inputs: list[str | Path] = [settings.model]
    for path in (settings.prompts, settings.test, settings.sentences):
        if path:
            inputs.append(find_text(path))
    with working_in(settings.out, "cure", _OUTPUTS, inputs, settings.user_dir) as commands:
        return _Cure(settings, flags, commands).run_stages(prompts)


def _own_training_flags(settings: CureSettings) -> list[Word]:
    """List the flags of `fairseq-train`, without those of `--train-flags`."""
    updates = settings.max_update
    flags: list[Word] = ["--finetune-from-model", settings.out / "data" / "model.pt"]
    flags += _TRAINING.split()
    flags += ["--ul-continuation-length", settings.continuation_length]
    flags += ["--warmup-updates", min(_WARMUP_UPDATES, updates // 2)]
    flags += ["--total-num-update", updates, "--max-update", updates]
    if settings.cpu:
        flags.append("--cpu")
    if settings.fp16:
        flags.append("--fp16")
    if settings.bf16:
        flags.append("--bf16")
    return flags


def _training_flags(settings: CureSettings) -> TrainingFlags:
    """Parse all the flags of `fairseq-train`. Without an adapter, the default rate is lower."""
    own = _own_training_flags(settings)
    flags = TrainingFlags(own, settings.train_flags)
    if _trains_adapter(flags):
        return flags
    return TrainingFlags([*own, "--lr", _RATE_WITHOUT_LORA], settings.train_flags)


def _trains_adapter(flags: TrainingFlags) -> bool:
    return bool(getattr(flags.args, "lora_rank", 0))  # Another --arch has no such flag.


def _read_prompts(settings: CureSettings) -> dict[str, list[Conversation]]:
    """Make each set of prompts, by the name of its file, and check that the model can read them."""
    template_kwargs = settings.chat_template_kwargs
    given = read_conversations(find_text(settings.prompts), template_kwargs)
    test = None
    if settings.test:
        test = read_conversations(find_text(settings.test), template_kwargs)
    split = hold_out(given, test)
    sentences_file = find_text(settings.sentences) if settings.sentences else None
    copying = make_copying_tests(sentences_file, like=split.test[0])
    prompts = {
        "train": split.train,
        "test": split.test,
        "sentences": copying.sentences,
        "passages": copying.passages,
    }

    template = Template.load(settings.model)
    template.check_variables(template_kwargs)
    for conversations in prompts.values():
        for conversation in conversations:
            template.encode(conversation)
    return prompts


def _prompts_file(name: str) -> str:
    """Name the file of a set of prompts within the cure's folder, which also names its stage."""
    return f"prompts/{name}.jsonl"


def _evaluate_for_record(settings: EvaluateLmSettings) -> TableRecord:
    return TableRecord.from_table(evaluate_language_models(settings))


class _Cure:
    """The stages of one cure, in a folder that it holds."""

    def __init__(self, settings: CureSettings, flags: TrainingFlags, commands: Commands) -> None:
        self._settings = settings
        self._flags = flags
        self._commands = commands
        self._out = settings.out
        self._data = settings.out / "data"

    def run_stages(self, prompts: dict[str, list[Conversation]]) -> CureResult:
        for name, conversations in prompts.items():
            self._write_prompts(name, conversations)
        self._import_model()
        if self._settings.train_flags:
            self._flags.try_building(self._data, load_text=True)
        logger.info(describe_looping(self._measure_before()))

        self._train()
        model = self._export_model()
        adapter = self._export_adapter()
        tables = CureTables(
            report=self._measure_answers(),
            sentences=self._measure_copying("sentences"),
            passages=self._measure_copying("passages"),
        )
        return CureResult(tables, model, adapter, page=self._out / "report.html")

    def _write_prompts(self, name: str, conversations: list[Conversation]) -> None:
        output = _prompts_file(name)
        lines = [conversation.json_line() for conversation in conversations]

        def write() -> None:
            with staged(self._out / output) as draft:
                draft.write_text("".join(lines), "utf-8")

        self._commands.run([output], Recipe(lines), write)

    def _import_model(self) -> None:
        model = self._settings.model
        train = _prompts_file("train")
        test = _prompts_file("test")
        importing = ImportHfSettings(
            Place(model),
            out=self._data,
            train=self._out / train,
            test=self._out / test,
            chat_template_kwargs=self._settings.chat_template_kwargs,
        )
        inputs = Inputs([train, test], fingerprint(model))
        self._commands.create("data", import_hf_model, importing, inputs)

    def _train(self) -> None:
        """Train the model. Other test prompts or a new model card redo the import, but not this."""
        model_digest = ChatFolder(self._data).working_digest()
        recipe = Recipe([self._flags.essentials(), model_digest], [_prompts_file("train")])
        old_flags = [*_own_training_flags(self._settings), *self._settings.train_flags]
        self._commands.train(self._data, self._flags, recipe, Recipe(old_flags, ["data"]))

    def _export_model(self) -> Path:
        out = self._out / "model"
        exporting = ExportHfSettings(self._data, path=self._commands.last_checkpoint, out=out)
        self._commands.create("model", export_hf_model, exporting, Inputs([SAVES]))
        return out

    def _export_adapter(self) -> Path | None:
        if not _trains_adapter(self._flags):
            self._commands.retire("adapter")
            return None
        out = self._out / "adapter"
        exporting = ExportHfSettings(
            self._data, path=self._commands.last_checkpoint, out=out, adapter=True
        )
        self._commands.create("adapter", export_hf_model, exporting, Inputs([SAVES]))
        return out

    def _measure_before(self) -> TableRecord:
        """Measure the answers of the model as it came, without the check of structured text."""
        measuring = Settings(continuation_length=self._settings.continuation_length, frames=0)
        return self._measure(["before.json"], self._original_alone(measuring), Inputs(["data"]))

    def _measure_answers(self) -> TableRecord:
        measuring = Settings(continuation_length=self._settings.continuation_length)
        inputs = Inputs(["model", "data"], in_format_1=Inputs(["model"]))
        return self._compare_models("report", measuring, inputs)

    def _measure_copying(self, name: str) -> TableRecord:
        length = min(self._settings.continuation_length, _COPY_LENGTH)
        measuring = Settings(continuation_length=length, frames=0)
        prompts = _prompts_file(name)
        inputs = Inputs(["model", prompts])
        return self._compare_models(name, measuring, inputs, prompts=self._out / prompts)

    def _compare_models(
        self, name: str, measuring: Settings, inputs: Inputs, prompts: Path | None = None
    ) -> TableRecord:
        """Measure the model as it came, its rivals and the cured model, into JSON and a page."""
        original = self._original_alone(measuring)
        evaluation = replace(
            original,
            path=[*original.path, self._out / "model"],
            rival=list(RIVALS),
            prompts=prompts,
            html=self._out / f"{name}.html",
        )
        return self._measure([f"{name}.json", f"{name}.html"], evaluation, inputs)

    def _original_alone(self, measuring: Settings) -> EvaluateLmSettings:
        """Make the settings that measure only the model as it came."""
        return EvaluateLmSettings(
            self._data,
            path=[self._data / "model.pt"],
            measuring=measuring,
            cpu=self._settings.cpu,
            fp16=self._settings.fp16,
            bf16=self._settings.bf16,
        )

    def _measure(
        self, outputs: list[str], evaluation: EvaluateLmSettings, inputs: Inputs
    ) -> TableRecord:
        return self._commands.measure(
            outputs, _evaluate_for_record, evaluation, inputs, TableRecord
        )
