"""`fairseq-ext cure`."""

import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.chat_logs.conversations import Conversation, read_conversations
from fairseq_ext.cli import options
from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.staging import staged
from fairseq_ext.files.text import find_text, printable
from fairseq_ext.generate.generation import ANSWER_LENGTH
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.model import ARCHITECTURE
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.hf.model_files import fingerprint
from fairseq_ext.hf.pretrained import check_causal, check_decoder_only, load_config, load_model
from fairseq_ext.ops.loops import RULE_NGRAM
from fairseq_ext.workflows.commands import SAVES, Commands, Inputs, Place, working_in
from fairseq_ext.workflows.cure.prompts import copying_tests, hold_out
from fairseq_ext.workflows.cure.summary import RIVALS, looping, summary
from fairseq_ext.workflows.stages import Recipe
from fairseq_ext.workflows.training_flags import TrainingFlags

logger = logging.getLogger(__name__)

_UPDATES = 186
_WARMUP = 10
_COPY_LENGTH = 100
_RATE_WITHOUT_LORA = 2e-5
"""Usual for fine-tuning all the weights, and not tuned here."""
_TRAINING = (
    f"--task chat --arch {ARCHITECTURE} --criterion unlikelihood_seq --lora-rank 16 --batch-size 8 "
    "--optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 --lr 5e-4 "
    "--lr-scheduler polynomial_decay --fast-cpu --distributed-world-size 1 --disable-validation "
    "--save-interval-updates 8 --keep-interval-updates 1 --no-epoch-checkpoints"
)
_COPYING = ("sentences", "passages")
_OUTPUTS = ("prompts", "data", "before.json", SAVES, "model", "adapter")
_PAGES = [f"{name}.{kind}" for name in ("report", *_COPYING) for kind in ("json", "html")]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the hub, or a folder")
    add("prompts", type=Path, metavar="PROMPTS", help="a log: JSON, CSV, or one prompt a line")
    add("--out", type=Path, required=True, metavar="DIR", help="the same one again goes on")
    text = "the prompts to measure on (default: a fifth of PROMPTS, and at most 100)"
    add("--test", type=Path, metavar="FILE", help=text)
    add("--sentences", type=Path, metavar="FILE", help="for the copying tests, one a line")
    text = f"the length of training ({_UPDATES})"
    add("--max-update", type=options.positive, default=_UPDATES, metavar="N", help=text)
    text = f"the most tokens of an answer ({ANSWER_LENGTH})"
    add("--continuation-length", type=options.positive, metavar="N", help=text)
    options.add_train_flags(parser, "--batch-size 4")
    options.add_template_kwargs(parser)
    options.add_placement(parser)


def run(args: Namespace) -> None:
    """All that can be checked quickly is checked before the folder is made."""
    for library, extra in (("peft", "hf"), ("matplotlib", "report"), ("jinja2", "report")):
        require(library, extra)
    if (args.continuation_length or ANSWER_LENGTH) <= RULE_NGRAM:
        raise InputError(
            f"--continuation-length must be above {RULE_NGRAM}, the length of a repeat"
        )
    args.cpu |= torch.cuda.is_available() and options.placement(args).device.type == "cpu"
    flags = _training_flags(args)
    check_decoder_only(load_config(args.model), args.model)
    prompts = _prompts(args)
    check_causal(load_model(args.model, "auto"), args.model)

    texts = [find_text(path) for path in (args.prompts, args.test, args.sentences) if path]
    outputs = (*_OUTPUTS, *_PAGES)
    with working_in(args.out, "cure", outputs, [args.model, *texts], args.user_dir) as commands:
        tables = _Cure(args, flags, commands).run(prompts)
    print(summary(tables))
    out = args.out
    print(printable(f"\nThe cured model is in {out / 'model'}"))
    if flags.args.lora_rank:
        print(printable(f"Its adapter is in {out / 'adapter'}"))
    print(printable(f"Read the answers in {out / 'report.html'}"))


def _placement(args: Namespace) -> list[str]:
    return [f"--{name}" for name in ("cpu", "fp16", "bf16") if getattr(args, name)]


def _own_flags(args: Namespace) -> list[Any]:
    """The flags of `fairseq-train`, before those of `--train-flags`."""
    updates = args.max_update
    flags = ["--finetune-from-model", args.out / "data" / "model.pt", *_TRAINING.split()]
    flags += ["--ul-continuation-length", args.continuation_length or ANSWER_LENGTH]
    flags += ["--warmup-updates", min(_WARMUP, updates // 2)]
    flags += ["--total-num-update", updates, "--max-update", updates]
    return [*flags, *_placement(args)]


def _training_flags(args: Namespace) -> TrainingFlags:
    flags = TrainingFlags(_own_flags(args), args.train_flags)
    if getattr(flags.args, "lora_rank", 0):
        return flags
    return TrainingFlags([*_own_flags(args), "--lr", _RATE_WITHOUT_LORA], args.train_flags)


def _prompts(args: Namespace) -> dict[str, list[Conversation]]:
    def read(path: Path) -> list[Conversation]:
        return read_conversations(find_text(path), args.chat_template_kwargs)

    train, test = hold_out(read(args.prompts), args.test and read(args.test))
    copying = copying_tests(args.sentences and find_text(args.sentences), test[0])
    for conversation in (one for name in _COPYING for one in copying[name]):
        conversation.place = "a test of copying, which --sentences can shorten"
    prompts = {"train": train, "test": test, **copying}
    template = Template.load(args.model)
    template.check_variables(args.chat_template_kwargs)
    for conversation in (one for each in prompts.values() for one in each):
        template.encode(conversation)
    return prompts


class _Cure:
    def __init__(self, args: Namespace, flags: TrainingFlags, commands: Commands) -> None:
        self._args = args
        self._flags = flags
        self._commands = commands
        self._out = args.out
        self._data = args.out / "data"

    def run(self, prompts: dict[str, list[Conversation]]) -> dict[str, Any]:
        args = self._args
        out = self._out
        files = {name: self._write(name, each) for name, each in prompts.items()}
        self._import(files["train"], files["test"])
        if args.train_flags:
            self._flags.rehearse(self._data, load_text=True)
        length = args.continuation_length or ANSWER_LENGTH
        answers = ["--continuation-length", length]
        before = self._measure(["before.json"], [*answers, "--frames", 0], Inputs(["data"]))
        logger.info(looping(before))
        self._train()
        self._export()

        rows = ["--path", out / "model", *(word for one in RIVALS for word in ("--rival", one))]
        copying = ["--continuation-length", min(length, _COPY_LENGTH), "--frames", 0, "--prompts"]
        tables = {}
        for name in ("report", *_COPYING):
            if name in _COPYING:
                flags = [*copying, files[name]]
                inputs = Inputs(["model", f"prompts/{name}.jsonl"])
            else:
                flags = answers
                inputs = Inputs(["model", "data"], stored=Inputs(["model"]))
            words = [*rows, *flags, "--html", out / f"{name}.html"]
            tables[name] = self._measure([f"{name}.json", f"{name}.html"], words, inputs)
        return tables

    def _write(self, name: str, conversations: list[Conversation]) -> Path:
        output = f"prompts/{name}.jsonl"
        lines = [one.line() for one in conversations]

        def write() -> None:
            with staged(self._out / output) as draft:
                draft.write_text("".join(lines), "utf-8")

        self._commands.run([output], Recipe(lines), write)
        return self._out / output

    def _import(self, train: Path, test: Path) -> None:
        command = ["import-hf", Place(self._args.model), "--out", self._data]
        command += ["--train", train, "--test", test]
        if kwargs := self._args.chat_template_kwargs:
            command += ["--chat-template-kwargs", json.dumps(kwargs)]
        after = ["prompts/train.jsonl", "prompts/test.jsonl"]
        self._commands.make(["data"], command, Inputs(after, fingerprint(self._args.model)))

    def _train(self) -> None:
        """Other test prompts or a new model card make a new chat folder, but no new training."""
        model = ChatFolder(self._data).working_digest()
        recipe = Recipe([self._flags.essentials(), model], ["prompts/train.jsonl"])
        stored = Recipe([*_own_flags(self._args), *self._args.train_flags], ["data"])
        self._commands.train(self._data, self._flags, recipe, stored)

    def _export(self) -> None:
        export = ["export-hf", self._data, "--path", self._out / SAVES / "checkpoint_last.pt"]
        self._commands.make(["model"], [*export, "--out", self._out / "model"], Inputs([SAVES]))
        if self._flags.args.lora_rank:
            words = [*export, "--out", self._out / "adapter", "--adapter"]
            self._commands.make(["adapter"], words, Inputs([SAVES]))
        else:
            self._commands.retire("adapter")

    def _measure(self, outputs: list[str], flags: list[Any], inputs: Inputs) -> dict[str, Any]:
        command = ["evaluate-lm", self._data, "--path", self._data / "model.pt", *flags]
        return self._commands.measure(outputs, [*command, *_placement(self._args)], inputs)
