"""The stages of a cure: import the model, train it, export it, and measure it before and after."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fairseq_ext.chat_logs.conversations import Conversation, read_conversations
from fairseq_ext.errors import InputError
from fairseq_ext.evaluate.commands.evaluate_lm import EvaluateLmSettings, evaluate_language_models
from fairseq_ext.evaluate.formats import TableRecord
from fairseq_ext.evaluate.table import Settings
from fairseq_ext.extras import require
from fairseq_ext.files.staging import staged
from fairseq_ext.files.text import find_text
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.hf.commands import (
    ExportHfSettings,
    ImportHfSettings,
    export_hf_model,
    import_hf_model,
)
from fairseq_ext.hf.model_files import fingerprint, local_folder, weight_files
from fairseq_ext.hf.pretrained import check_causal, check_decoder_only, load_config, load_model
from fairseq_ext.hf.weights import stored_precision
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.ops.loops import RULE_NGRAM
from fairseq_ext.workflows.command_line import Place
from fairseq_ext.workflows.commands import SAVES, Commands, Inputs, working_in
from fairseq_ext.workflows.cure.forecast import (
    Workload,
    describe_memory,
    describe_time,
    measure_speed,
)
from fairseq_ext.workflows.cure.memory import Shape
from fairseq_ext.workflows.cure.prompts import hold_out, make_copying_tests
from fairseq_ext.workflows.cure.settings import CureSettings
from fairseq_ext.workflows.cure.summary import GREEDY, RIVALS, SERVING, CureTables
from fairseq_ext.workflows.cure.training import Hardware, Training, plan_training
from fairseq_ext.workflows.stages import Recipe

logger = logging.getLogger(__name__)

_COPY_LENGTH = 100
"""The most tokens of an answer in a test of copying."""
_MODELS = 2
"""The measurements have the model as it came, and the cured one."""
_CHECKED_TOKENS = 30_000
"""About so many tokens each model reads for its perplexity and the check of structured text."""
_OUTPUTS = (
    "prompts",
    "data",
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


class _Prompts(NamedTuple):
    """One set of prompts."""

    conversations: list[Conversation]
    lengths: list[int]
    """The tokens of each prompt."""
    has_answers: bool
    """Whether most of them come with an answer."""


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
    check_decoder_only(load_config(settings.model), settings.model)
    prompts = _read_prompts(settings)
    shape, is_stored_in_half = _inspect_model(settings.model)
    hardware = Hardware.find(settings, is_stored_in_half)
    train = prompts["train"]
    training = plan_training(
        settings, hardware, shape, is_stored_in_half, train.lengths, train.has_answers
    )

    inputs: list[str | Path] = [settings.model]
    for path in (settings.prompts, settings.test, settings.sentences):
        if path:
            inputs.append(find_text(path))
    with working_in(settings.out, "cure", _OUTPUTS, inputs, settings.user_dir) as commands:
        return _Cure(settings, prompts, hardware, training, commands).run_stages()


def _inspect_model(name: str) -> tuple[Shape, bool]:
    """Check a model, and return its shape and whether it is stored in half precision."""
    network = load_model(name, "auto")
    check_causal(network, name)
    folder = local_folder(name)
    # The import keeps safetensors files as they are, and saves any others as they were loaded.
    precision = stored_precision(folder) if weight_files(folder) else network.dtype
    return Shape.of(network), precision in (torch.float16, torch.bfloat16)


def _read_prompts(settings: CureSettings) -> dict[str, _Prompts]:
    """Make each set of prompts, by the name of its file, and check that the model can read them."""
    template_kwargs = settings.chat_template_kwargs
    given = read_conversations(find_text(settings.prompts), template_kwargs)
    test = None
    if settings.test:
        test = read_conversations(find_text(settings.test), template_kwargs)
    split = hold_out(given, test)
    sentences_file = find_text(settings.sentences) if settings.sentences else None
    copying = make_copying_tests(sentences_file, like=split.test[0])
    sets = {
        "train": split.train,
        "test": split.test,
        "sentences": copying.sentences,
        "passages": copying.passages,
    }

    template = Template.load(settings.model)
    template.check_variables(template_kwargs)
    prompts = {}
    for name, conversations in sets.items():
        examples = [template.encode(conversation) for conversation in conversations]
        lengths = [len(example.prompt) for example in examples]
        answers = sum(1 for example in examples if example.answer)
        prompts[name] = _Prompts(conversations, lengths, has_answers=2 * answers > len(examples))
    return prompts


def _prompts_file(name: str) -> str:
    """Name the file of a set of prompts within the cure's folder, which also names its stage."""
    return f"prompts/{name}.jsonl"


def _evaluate_for_record(settings: EvaluateLmSettings) -> TableRecord:
    return TableRecord.from_table(evaluate_language_models(settings))


class _Cure:
    """The stages of one cure, in a folder that it holds."""

    def __init__(
        self,
        settings: CureSettings,
        prompts: dict[str, _Prompts],
        hardware: Hardware,
        training: Training,
        commands: Commands,
    ) -> None:
        self._settings = settings
        self._prompts = prompts
        self._hardware = hardware
        self._training = training
        self._commands = commands
        self._out = settings.out
        self._data = settings.out / "data"
        self._copy_length = min(settings.continuation_length, _COPY_LENGTH)

    def run_stages(self) -> CureResult:
        for name, prompts in self._prompts.items():
            self._write_prompts(name, prompts.conversations)
        self._import_model()
        if self._settings.train_flags:
            self._training.flags.try_building(self._data, load_text=True)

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
        recipe = Recipe([self._training.essentials, model_digest], [_prompts_file("train")])
        self._commands.train(self._data, self._training.flags, recipe, on_start=self._forecast)

    def _forecast(self) -> None:
        logger.info(describe_memory(self._training, self._hardware))
        placement = self._hardware.placement(self._settings)
        model = HuggingFaceModel(load_model(ChatFolder(self._data).model_path, placement.dtype))
        speed = measure_speed(model, placement)
        logger.info(describe_time(self._training, self._count_work(), speed))

    def _count_work(self) -> Workload:
        test = self._prompts["test"].lengths
        copies = self._prompts["sentences"].lengths + self._prompts["passages"].lengths
        copy_rows = _MODELS + len(RIVALS)
        test_rows = copy_rows + _MODELS  # Both models also answer at a temperature.
        answer_tokens = test_rows * len(test) * self._settings.continuation_length
        answer_tokens += copy_rows * len(copies) * self._copy_length
        prompt_tokens = test_rows * sum(test) + copy_rows * sum(copies) + _MODELS * _CHECKED_TOKENS
        mean_prompt = float(np.mean(self._prompts["train"].lengths))
        return Workload(mean_prompt, answer_tokens, prompt_tokens)

    def _export_model(self) -> Path:
        out = self._out / "model"
        exporting = ExportHfSettings(self._data, path=self._commands.last_checkpoint, out=out)
        self._commands.create("model", export_hf_model, exporting, Inputs([SAVES]))
        return out

    def _export_adapter(self) -> Path | None:
        if not self._training.has_adapter:
            self._commands.retire("adapter")
            return None
        out = self._out / "adapter"
        exporting = ExportHfSettings(
            self._data, path=self._commands.last_checkpoint, out=out, adapter=True
        )
        self._commands.create("adapter", export_hf_model, exporting, Inputs([SAVES]))
        return out

    def _measure_answers(self) -> TableRecord:
        measuring = Settings(continuation_length=self._settings.continuation_length)
        inputs = Inputs(["model", "data"])
        return self._compare_models("report", measuring, inputs, searches=[GREEDY, SERVING])

    def _measure_copying(self, name: str) -> TableRecord:
        measuring = Settings(continuation_length=self._copy_length, frames=0)
        prompts = _prompts_file(name)
        inputs = Inputs(["model", prompts])
        return self._compare_models(name, measuring, inputs, [GREEDY], self._out / prompts)

    def _compare_models(
        self,
        name: str,
        measuring: Settings,
        inputs: Inputs,
        searches: list[str],
        prompts: Path | None = None,
    ) -> TableRecord:
        """Measure the model as it came, its rivals and the cured model, into JSON and a page."""
        hardware = self._hardware
        evaluation = EvaluateLmSettings(
            self._data,
            path=[self._data / "model.pt", self._out / "model"],
            search=searches,
            rival=list(RIVALS),
            measuring=replace(measuring, max_tokens=self._training.memory.cache_positions),
            prompts=prompts,
            html=self._out / f"{name}.html",
            cpu=not hardware.cards,
            fp16=self._settings.fp16,
            bf16=self._settings.bf16 or hardware.bf16,
        )
        outputs = [f"{name}.json", f"{name}.html"]
        neutral = ["max_tokens"]  # A finished stage stands on any hardware.
        if hardware.bf16:
            neutral.append("bf16")
        return self._commands.measure(
            outputs, _evaluate_for_record, evaluation, inputs, TableRecord, neutral
        )
