"""Reading and trying the flags of a workflow's `fairseq-train`, before any long stage."""

import io
import json
import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch
from fairseq import optim, options, tasks
from fairseq.optim import lr_scheduler

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.checkpoints.start import training_config
from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag_of
from fairseq_ext.workflows.neutral import NEUTRAL_FLAGS, VALIDATION_FLAGS

# The later stages count on these.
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
_OF_THE_HARDWARE = (
    ("dataset", "max_tokens"),
    ("distributed_training", "distributed_world_size"),
    ("common", "fp16"),
    ("common", "bf16"),
)


class TrainingFlags:
    """A workflow's own flags, and then those of `--train-flags`, which override them."""

    def __init__(self, own: Sequence[Any], given: Sequence[str]) -> None:
        self.words = [*own, *given]
        self.args, self._settings = _parse(self.words)
        if given:
            self._check_reserved(own)
        self._check_precision()

    def _check_reserved(self, own: Sequence[Any]) -> None:
        usual, _ = _parse(own)
        for name in _RESERVED:
            if getattr(self.args, name) != getattr(usual, name):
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
        """The settings that can change the last checkpoint, however they were spelt, as JSON."""
        neutral = NEUTRAL_FLAGS
        if self.args.patience <= 0 and self.args.lr_scheduler != "reduce_lr_on_plateau":
            neutral |= VALIDATION_FLAGS
        settings = self._settings.items()
        found = {name: value for name, value in settings if flag_of(name) not in neutral}
        return json.dumps(found, default=str, sort_keys=True)

    def rehearse(self, data: Path, load_text: bool) -> None:
        """Build what `fairseq-train` would on this folder, so that a wrong value shows now."""
        try:
            with _quietly(), torch.random.fork_rng(devices=[]):
                _build(training_config(data, list(map(str, self.words))), load_text)
        except InputError as error:
            raise InputError(f"--train-flags: {error}") from None
        except Exception as error:  # fairseq checks its settings by assertions, and much else.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(f"--train-flags: fairseq-train would fail ({cause})") from None

    def check_resuming(self, last: Path) -> None:
        """Refuse to go on from a save that other hardware made, with another batch or precision."""
        if not last.is_file():
            return
        saved = Checkpoint(last).cfg
        for group, name in _OF_THE_HARDWARE:
            before = saved[group][name]
            now = getattr(self.args, name)
            if before != now:
                raise InputError(
                    f"the training in {last.parent} began with {flag_of(name)} {before}, which "
                    f"would now be {now}; go on with the cards and the precision that it had, or "
                    "remove that folder to begin again"
                )


def _parse(words: Sequence[Any]) -> tuple[Namespace, dict[str, Any]]:
    """Parse flags into all of fairseq's arguments, and into those that differ from its defaults.

    The workflow's paths are left out of the second, since the stages before stand for their files.
    """
    parser = options.get_training_parser()
    arguments = ["data", *map(str, words)]
    try:
        with redirect_stderr(io.StringIO()) as said:
            args = options.parse_args_and_arch(parser, arguments)
    except SystemExit:
        cause = said.getvalue().strip().rpartition("error: ")[2].replace("<lambda> ", "")
        raise InputError(f"fairseq-train would refuse its flags: {cause}") from None
    except ValueError as error:
        raise InputError(f"fairseq-train would refuse its flags: {error}") from None

    places = {str(word) for word in words if isinstance(word, Path)}
    settings = {}
    for name, value in vars(parser.parse_args(arguments)).items():
        if value != parser.get_default(name) and str(value) not in places:
            settings[name] = value
    # Its default is the number of cards at hand.
    settings["distributed_world_size"] = args.distributed_world_size
    return args, settings


def _build(cfg: Any, load_text: bool) -> None:
    task = tasks.setup_task(cfg.task)
    model = task.build_model(cfg.model)
    task.build_criterion(cfg.criterion)
    if load_text:
        task.load_dataset(cfg.dataset.train_subset)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optim.build_optimizer(cfg.optimizer, weights)
    lr_scheduler.build_lr_scheduler(cfg.lr_scheduler, optimizer).step_update(0)


@contextmanager
def _quietly() -> Iterator[None]:
    """Show only warnings, such as that the student cannot start from its teacher."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
