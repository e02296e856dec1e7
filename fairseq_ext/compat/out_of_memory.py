"""Train on a batch that does not fit the card, in micro-batches.

fairseq skips such a batch. So the longest rows are never learnt from, and if no batch fits, the run
stays at update 0 for ever. This serves the criterions that have a method `split_batch`.
"""

import gc
import logging
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from fairseq.distributed import LegacyDistributedDataParallel
from fairseq.trainer import Trainer

from fairseq_ext.errors import InputError
from fairseq_ext.memory import is_out_of_memory

logger = logging.getLogger(__name__)

Sample = dict[str, Any]
Split = Callable[[Sample, int], list[Sample]]

# These exchange gradients only after the last micro-batch, so one rank can begin again alone.
_LATE_BACKENDS = ("legacy_ddp", "no_c10d")


class _PassTooLargeError(RuntimeError):
    """Memory ran out in a forward or backward pass, which can be redone. A step cannot."""


def apply() -> bool:
    stock_init = Trainer.__init__
    stock_step = Trainer.train_step

    @wraps(stock_init)
    def __init__(
        self: Trainer, cfg: Any, task: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any
    ) -> None:
        stock_init(self, cfg, task, model, criterion, *args, **kwargs)
        if hasattr(criterion, "split_batch"):
            self.splitter = _Splitter(criterion.split_batch)
            task.train_step = partial(_train_pass, task.train_step)
            task.valid_step = partial(_valid_pass, task.valid_step, criterion.split_batch)

    @wraps(stock_step)
    def train_step(self: Trainer, samples: list[Sample], raise_oom: bool = False) -> Any:
        if raise_oom or not hasattr(self, "splitter"):
            return stock_step(self, samples, raise_oom)
        while True:
            micro_batches = self.splitter.cut_batches(self, samples)
            try:
                return stock_step(self, micro_batches, raise_oom=True)
            except _PassTooLargeError:
                pass  # Out of this block, the failed pass lets go of its tensors.
            self.splitter.halve_micro_batches(self, samples)
            _clear_failed_pass(self)

    Trainer.__init__ = __init__
    Trainer.train_step = train_step
    return True


class _Splitter:
    """Remembers into how many micro-batches a batch must be cut."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._parts = 1

    def cut_batches(self, trainer: Trainer, samples: list[Sample]) -> list[Sample]:
        """Cut an update's batches into micro-batches of the size that is known to fit."""
        if self._parts == 1:
            return samples
        micro_batches = []
        for sample in samples:
            if sample:
                micro_batches += self._split(sample, self._parts)
            else:  # This rank has run out of data, and replays a batch for nothing.
                dummy_parts = self._split(trainer._dummy_batch, self._parts)
                trainer.reset_dummy_batch(dummy_parts[0])
                micro_batches.append(sample)
        return micro_batches

    def halve_micro_batches(self, trainer: Trainer, samples: list[Sample]) -> None:
        """Make the micro-batches half as large, or say why that cannot be done."""
        backend = str(trainer.cfg.distributed_training.ddp_backend)
        if trainer.data_parallel_world_size > 1 and backend not in _LATE_BACKENDS:
            raise InputError(
                "a batch does not fit into the GPU's memory; add --ddp-backend legacy_ddp, under "
                "which it is cut into micro-batches"
            )
        if not self._can_cut_finer(trainer, samples):
            raise InputError(
                "not even one row of a batch fits into the GPU's memory; free the card of other "
                "work, or take a larger card, a smaller model or shorter texts"
            )
        self._parts *= 2
        logger.warning("the GPU's memory is short, so each batch goes in %d parts", self._parts)

    def _can_cut_finer(self, trainer: Trainer, samples: list[Sample]) -> bool:
        """Whether asking for twice the parts would make any micro-batch smaller."""
        real_samples = [sample for sample in samples if sample]
        if not real_samples:  # The dummy batch has been cut down to one micro-batch already.
            return len(self._split(trainer._dummy_batch, 2 * self._parts)) > 1
        most_parts = max(len(self._split(sample, 2 * self._parts)) for sample in real_samples)
        return most_parts > self._parts


def _clear_failed_pass(trainer: Trainer) -> None:
    """Discard the gradients of a pass that broke off, and free its memory."""
    trainer.zero_grad()
    for module in trainer.model.modules():
        if isinstance(module, LegacyDistributedDataParallel):
            module.accumulate_grads = False  # An exception within its `no_sync` leaves this on.
    gc.collect()
    torch.cuda.empty_cache()


def _train_pass(train_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a task's forward and backward pass, and mark a shortage of memory as its own."""
    try:
        return train_step(*args, **kwargs)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise _PassTooLargeError(str(error)) from error
        raise


def _valid_pass(
    valid_step: Callable[..., Any], split: Split, sample: Sample, *args: Any, **kwargs: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """Validate on a batch, or add up the results of its halves if it does not fit."""
    try:
        return valid_step(sample, *args, **kwargs)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        halves = split(sample, 2)
        if len(halves) == 1:
            raise
    total_loss = 0
    total_size = 0
    total_log: dict[str, Any] = {}
    for half in halves:
        loss, size, log = _valid_pass(valid_step, split, half, *args, **kwargs)
        total_loss = total_loss + loss
        total_size = total_size + size
        for key, value in log.items():
            total_log[key] = total_log.get(key, 0) + value
    return total_loss, total_size, total_log
