"""`fairseq-ext cure`."""

import json
import logging
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.cli import options
from fairseq_ext.cli.curing.prompts import copying_tests, hold_out
from fairseq_ext.cli.curing.summary import RIVALS, looping, summary
from fairseq_ext.cli.pipeline.commands import Commands, working_in
from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.staging import staged
from fairseq_ext.files.text import find_text
from fairseq_ext.generate.generation import ANSWER_LENGTH
from fairseq_ext.hf.conversations import Conversation, read_conversations
from fairseq_ext.hf.model import ARCHITECTURE
from fairseq_ext.hf.model_files import fingerprint
from fairseq_ext.hf.template import Template
from fairseq_ext.ops.loops import RULE_NGRAM

logger = logging.getLogger(__name__)

_UPDATES, _WARMUP = 186, 10
_COPY_LENGTH = 100
_TRAINING = (
    f"--task chat --arch {ARCHITECTURE} --criterion unlikelihood_seq --lora-rank 16 --batch-size 8 "
    "--optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 --lr 5e-4 "
    "--lr-scheduler polynomial_decay --fast-cpu --distributed-world-size 1 --disable-validation "
    "--save-interval-updates 8 --keep-interval-updates 1 --no-epoch-checkpoints"
)
_COPYING = ("sentences", "passages")
_OUTPUTS = ("prompts", "data", "before.json", "checkpoints", "model", "adapter")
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
    text = "more flags for fairseq-train, as in --train-flags='--batch-size 4'"
    add("--train-flags", type=shlex.split, default=[], metavar="FLAGS", help=text)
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
    prompts = _prompts(args)
    with working_in(args.out, "cure", (*_OUTPUTS, *_PAGES)) as commands:
        tables = _Cure(args, commands).run(prompts)
    print(summary(tables))
    print(f"\nThe cured model is in {args.out / 'model'}\nIts adapter is in {args.out / 'adapter'}")
    print(f"Read the answers in {args.out / 'report.html'}")


def _prompts(args: Namespace) -> dict[str, list[Conversation]]:
    def read(path: Path) -> list[Conversation]:
        return read_conversations(find_text(path), args.chat_template_kwargs)

    train, test = hold_out(read(args.prompts), args.test and read(args.test))
    copying = copying_tests(args.sentences and find_text(args.sentences), test[0])
    for conversation in (one for name in _COPYING for one in copying[name]):
        conversation.place = "a test of copying, which --sentences can shorten"
    prompts, template = {"train": train, "test": test, **copying}, Template.load(args.model)
    template.check_variables(args.chat_template_kwargs)
    for conversation in (one for each in prompts.values() for one in each):
        template.encode(conversation)
    return prompts


class _Cure:
    def __init__(self, args: Namespace, commands: Commands) -> None:
        self._args, self._out, self._data = args, args.out, args.out / "data"
        self._commands = commands
        self._placement = [f"--{name}" for name in ("cpu", "fp16", "bf16") if getattr(args, name)]
        self._start = self._data / "model.pt"
        self._cured = args.out / "checkpoints" / "checkpoint_last.pt"

    def run(self, prompts: dict[str, list[Conversation]]) -> dict[str, Any]:
        args, out = self._args, self._out
        files = {name: self._write(name, each) for name, each in prompts.items()}
        self._import(files["train"], files["test"])
        length = args.continuation_length or ANSWER_LENGTH
        answers = ["--continuation-length", length]
        before = self._measure(["before.json"], [*answers, "--frames", 0], ["data"])
        logger.info(looping(before))
        self._train(length)
        export = ["export-hf", self._data, "--path", self._cured, "--out"]
        self._commands.make(["model"], [*export, out / "model"], ["checkpoints"])
        self._commands.make(["adapter"], [*export, out / "adapter", "--adapter"], ["checkpoints"])

        rows = ["--path", out / "model", *(word for one in RIVALS for word in ("--rival", one))]
        copying = ["--continuation-length", min(length, _COPY_LENGTH), "--frames", 0, "--prompts"]
        tables = {}
        for name in ("report", *_COPYING):
            flags = [*copying, files[name]] if name in _COPYING else answers
            after = ["model", *[f"prompts/{name}.jsonl"] * (name in _COPYING)]
            page = ["--html", out / f"{name}.html"]
            tables[name] = self._measure(
                [f"{name}.json", f"{name}.html"], rows + flags + page, after
            )
        return tables

    def _write(self, name: str, conversations: list[Conversation]) -> Path:
        output, lines = f"prompts/{name}.jsonl", [one.line() for one in conversations]

        def write() -> None:
            with staged(self._out / output) as draft:
                draft.write_text("".join(lines), "utf-8")

        self._commands.run([output], lines, write)
        return self._out / output

    def _import(self, train: Path, test: Path) -> None:
        kwargs = self._args.chat_template_kwargs
        command = ["import-hf", self._args.model, "--out", self._data, "--train", train]
        command += [
            "--test",
            test,
            *(["--chat-template-kwargs", json.dumps(kwargs)] * bool(kwargs)),
        ]
        contents = fingerprint(self._args.model)
        self._commands.make(
            ["data"], command, ["prompts/train.jsonl", "prompts/test.jsonl"], contents
        )

    def _train(self, length: int) -> None:
        updates = self._args.max_update
        flags = [
            *("--finetune-from-model", self._start, *_TRAINING.split()),
            *("--ul-continuation-length", length, "--warmup-updates", min(_WARMUP, updates // 2)),
            *("--total-num-update", updates, "--max-update", updates),
            *(*self._placement, *self._args.train_flags),
        ]
        self._commands.train(self._data, self._cured.parent, flags, updates, ["data"])

    def _measure(self, outputs: list[str], flags: list[Any], after: list[str]) -> dict[str, Any]:
        command = ["evaluate-lm", self._data, "--path", self._start, *flags, *self._placement]
        return self._commands.measure(outputs, command, after)
