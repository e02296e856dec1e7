"""What all the criterions share."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from fairseq import utils
from fairseq.criterions import FairseqCriterion
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from fairseq.logging.meters import MetersDict
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import II
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag, flag_of
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import fast_paths
from fairseq_ext.runtime.search.decoding import PLAIN_GPU_HELP
from fairseq_ext.training.fast_cpu import fast_cpu
from fairseq_ext.training.micro_batches import Sample, split_batch

Log = dict[str, Any]
Result = tuple[Tensor, int | Tensor, Log]


def fill_defaults(cfg: FairseqDataclass, **defaults: object) -> None:
    """Of the flags whose default depends on the task, and which are None until then."""
    for name, value in defaults.items():
        if getattr(cfg, name, value) is None:
            setattr(cfg, name, value)


def check_range(cfg: FairseqDataclass, name: str, low: float, high: float = math.inf) -> None:
    value = getattr(cfg, name)
    if value is not None and not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InputError(f"{flag_of(name)} must be {bounds}, got {value}")


def total(logs: list[Log], key: str) -> float:
    return float(sum(log.get(key, 0) for log in logs))


def log_mean(name: str, value: float, count: float, unit: float = math.log(2)) -> None:
    """Log `value / count`, by default in bits as fairseq does, unless nothing was counted."""
    if count:
        metrics.log_scalar(name, value / count / unit, count, round=3)


def _perplexity(meters: MetersDict) -> float | None:
    """None over a stretch of updates that were all sequence-level."""
    nll = meters["nll_loss"].avg
    return None if nll is None else utils.get_perplexity(nll)


@dataclass
class BaseConfig(FairseqDataclass):
    label_smoothing: float = flag(0.0, "label smoothing, as in label_smoothed_cross_entropy")
    fast_cpu: bool = flag(
        False, "on a CPU, train with bfloat16 products if it has them, and with cheaper dropout"
    )
    plain_gpu: bool = flag(False, PLAIN_GPU_HELP)
    share_batches: bool = flag(
        False, "deal the rows of each batch out among the ranks, so that more ranks keep the batch"
    )
    sentence_avg: bool = II("optimization.sentence_avg")


class BaseCriterion(FairseqCriterion):
    """Returns a summed loss, and logs the same summable keys for every batch."""

    needs_whole_weights = True  # See `compat.sharding`.

    def __init__(self, cfg: BaseConfig, task: FairseqTask) -> None:
        super().__init__(task)
        check_range(cfg, "label_smoothing", 0, 1)
        self.cfg = cfg

    def forward(self, model: BaseFairseqModel, sample: Sample, reduce: bool = True) -> Result:
        with (
            fast_cpu(model, self.cfg.fast_cpu and model.training),
            fast_paths(not self.cfg.plain_gpu),
            without_cudnn_attention(),
        ):
            loss, sample_size, log = self.compute(model, sample)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # fairseq adds tensors and plain numbers up apart, so all ranks must use the same form.
            log = {
                key: value
                if torch.is_tensor(value)
                else loss.new_full((), value, dtype=torch.double)
                for key, value in log.items()
            }
        common = {
            "loss": loss.detach().clone(),
            "sample_size": sample_size + 0,  # A copy, since fairseq may zero a tensor in place.
            "ntokens": sample["ntokens"],
            "nsentences": len(sample["target"]),
        }
        # fairseq adds the ranks' logs up by position, not by key.
        return loss, sample_size, dict(sorted((common | log).items()))

    def compute(self, model: BaseFairseqModel, sample: Sample) -> Result:
        """The loss, the sample size, and a log that holds at least `nll_loss` and `nll_tokens`."""
        raise NotImplementedError

    def split_batch(self, sample: Sample, parts: int) -> list[Sample]:
        """Cut a batch into at most so many micro-batches, to fit a card or to share among ranks."""
        return split_batch(sample, parts, self.padding_idx)

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        log_mean("loss", total(logging_outputs, "loss"), total(logging_outputs, "sample_size"))
        if tokens := total(logging_outputs, "nll_tokens"):
            log_mean("nll_loss", total(logging_outputs, "nll_loss"), tokens)
            metrics.log_derived("ppl", _perplexity)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True
