"""Reading and trying the flags of a workflow's `fairseq-train`, before any long stage."""

import io
import json
import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fairseq import optim, options, tasks
from fairseq.optim import lr_scheduler
from omegaconf import DictConfig

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.checkpoints.untrained import training_config
from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag_of
from fairseq_ext.workflows.command_line import Word
from fairseq_ext.workflows.neutral import NEUTRAL_FLAGS, VALIDATION_FLAGS

_RESERVED = (
    "checkpoint_suffix",
    "no_last_checkpoints",
    "no_save",
    "no_save_optimizer_state",
    "reset_dataloader",
    "reset_optimizer",
    "restore_file",
    "save_dir",
    "task",
)
"""The settings that `--train-flags` cannot change, since the later stages count on them."""
_HARDWARE_SETTINGS = {
    "max_tokens": "dataset",
    "distributed_world_size": "distributed_training",
    "fp16": "common",
    "bf16": "common",
}
"""The settings that a workflow chooses by the hardware, each with its group in a checkpoint."""


class _ParsedFlags(NamedTuple):
    args: Namespace
    """All of fairseq's arguments."""
    changed: dict[str, Any]
    """Those that differ from fairseq's defaults.

    The workflow's paths are left out, since the stages before stand for their files.
    """


class TrainingFlags:
    """A workflow's own flags, and then those of `--train-flags`, which override them."""

    def __init__(self, own: Sequence[Word], given: Sequence[str]) -> None:
        self.words = [*own, *given]
        parsed = _parse_flags(self.words)
        self.args = parsed.args
        self._changed = parsed.changed
        if given:
            self._check_reserved(own)
        self._check_precision()

    def _check_reserved(self, own: Sequence[Word]) -> None:
        # As in the real command, a folder comes first. So fairseq's default counts as a change.
        save_dir = ["--save-dir", "the workflow's own"]
        usual = _parse_flags([*save_dir, *own]).args
        overridden = _parse_flags([*save_dir, *self.words]).args
        for name in _RESERVED:
            if getattr(overridden, name) != getattr(usual, name):
                raise InputError(
                    f"--train-flags cannot set {flag_of(name)}, which the other stages count on"
                )

    def _check_precision(self) -> None:
        args = self.args
        is_on_cpu = args.cpu or not torch.cuda.is_available()
        needs_gpu = args.fp16 and not (args.fp16_no_flatten_grads or args.memory_efficient_fp16)
        if is_on_cpu and needs_gpu:
            raise InputError("training with --fp16 needs a GPU; leave that flag out")

    def essentials(self) -> str:
        """Return the settings that can change the last checkpoint as JSON, however spelt."""
        stops_early = self.args.patience > 0
        rate_follows_validation = self.args.lr_scheduler == "reduce_lr_on_plateau"
        if stops_early or rate_follows_validation:
            neutral = NEUTRAL_FLAGS
        else:
            neutral = NEUTRAL_FLAGS | VALIDATION_FLAGS
        essential = {
            name: value for name, value in self._changed.items() if flag_of(name) not in neutral
        }
        return json.dumps(essential, default=str, sort_keys=True)

    def try_building(self, data: Path, load_text: bool) -> None:
        """Build what `fairseq-train` would on this folder, so that a wrong value shows now."""
        arguments = [str(word) for word in self.words]
        try:
            with _only_warnings(), torch.random.fork_rng(devices=[]):
                _build_training(training_config(data, arguments), load_text)
        except InputError as error:
            raise InputError(f"--train-flags: {error}") from None
        except Exception as error:  # fairseq checks its settings by assertions, and much else.
            first_line = str(error).strip().partition("\n")[0]
            cause = first_line or type(error).__name__
            raise InputError(f"--train-flags: fairseq-train would fail ({cause})") from None

    def check_resuming(self, last: Path) -> None:
        """Refuse to go on from a save that other hardware made, with another batch or precision."""
        if not last.is_file():
            return
        saved = Checkpoint(last).cfg
        for name, group in _HARDWARE_SETTINGS.items():
            before = saved[group][name]
            now = getattr(self.args, name)
            if before != now:
                raise InputError(
                    f"the training in {last.parent} began with {flag_of(name)} {before}, which "
                    f"would now be {now}; go on with the cards and the precision that it had, or "
                    "remove that folder to begin again"
                )


def _parse_flags(words: Sequence[Word]) -> _ParsedFlags:
    """Parse flags as `fairseq-train` does, but raise an `InputError` where that would exit."""
    parser = options.get_training_parser()
    arguments = ["data", *(str(word) for word in words)]
    try:
        with redirect_stderr(io.StringIO()) as complaints:
            args = options.parse_args_and_arch(parser, arguments)
    except SystemExit:
        _usage, _, message = complaints.getvalue().strip().rpartition("error: ")
        cause = message.replace("<lambda> ", "")  # argparse names a value's type by its function.
        raise InputError(f"fairseq-train would refuse its flags: {cause}") from None
    except ValueError as error:
        raise InputError(f"fairseq-train would refuse its flags: {error}") from None

    places = {str(word) for word in words if isinstance(word, Path)}
    changed = {}
    for name, value in vars(parser.parse_args(arguments)).items():
        if value != parser.get_default(name) and str(value) not in places:
            changed[name] = value
    # Its default is the number of cards at hand.
    changed["distributed_world_size"] = args.distributed_world_size
    return _ParsedFlags(args, changed)


def _build_training(cfg: DictConfig, load_text: bool) -> None:
    """Build the task, model, criterion, optimizer and schedule, and let them go."""
    task = tasks.setup_task(cfg.task)
    model = task.build_model(cfg.model)
    task.build_criterion(cfg.criterion)
    if load_text:
        task.load_dataset(cfg.dataset.train_subset)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optim.build_optimizer(cfg.optimizer, weights)
    lr_scheduler.build_lr_scheduler(cfg.lr_scheduler, optimizer).step_update(0)


@contextmanager
def _only_warnings() -> Iterator[None]:
    """Show only warnings, such as that the student cannot start from its teacher."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
