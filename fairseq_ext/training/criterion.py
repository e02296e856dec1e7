"""What all the criterions share."""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
from fairseq import utils
from fairseq.criterions import FairseqCriterion
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from fairseq.logging.meters import MetersDict
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import II, OmegaConf, open_dict
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag, flag_of
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import fast_paths
from fairseq_ext.runtime.search.decoding import PLAIN_GPU_HELP
from fairseq_ext.training.fast_cpu import fast_cpu
from fairseq_ext.training.micro_batches import Sample, split_batch

Log = dict[str, Any]
"""Sums by name. Every batch has the same keys."""
Result = tuple[Tensor, int | Tensor, Log]
"""What fairseq asks of a criterion: the summed loss, the size that divides it, and the log."""

_NATS_A_BIT = math.log(2)


def fill_defaults(cfg: FairseqDataclass, **defaults: object) -> None:
    """Set those of these flags that `cfg` has and that are None, as a task's defaults."""
    for name, value in defaults.items():
        if hasattr(cfg, name) and getattr(cfg, name) is None:
            setattr(cfg, name, value)


def add_missing_flags(cfg: Any, settings: type[FairseqDataclass]) -> None:
    """Give a checkpoint's settings the defaults of the flags that its release did not have."""
    if not OmegaConf.is_config(cfg):
        return
    with open_dict(cfg):
        for option in fields(settings):
            if option.name not in cfg.keys():  # noqa: SIM118  # `in cfg` would resolve the value.
                cfg[option.name] = option.default


def check_range(cfg: FairseqDataclass, name: str, low: float, high: float = math.inf) -> None:
    """Refuse a flag that is given and lies outside the bounds, or is infinite."""
    value = getattr(cfg, name)
    if value == math.inf:
        raise InputError(f"{flag_of(name)} must be finite")
    if value is not None and not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InputError(f"{flag_of(name)} must be {bounds}, got {value}")


def sum_logs(logs: list[Log], key: str) -> float:
    """Add one key up over the logs of all batches and ranks."""
    return float(sum(log.get(key, 0) for log in logs))


def log_mean(name: str, value: float, count: float, unit: float = _NATS_A_BIT) -> None:
    """Log `value / count`, by default in bits as fairseq does, unless nothing was counted."""
    if count:
        metrics.log_scalar(name, value / count / unit, count, round=3)


def log_ratio(name: str, logs: list[Log], key: str, per: str, unit: float = _NATS_A_BIT) -> None:
    """Log the sum of `key` over that of `per`, as `log_mean` does."""
    log_mean(name, sum_logs(logs, key), sum_logs(logs, per), unit)


def _perplexity(meters: MetersDict) -> float | None:
    """Return the perplexity, or None over a stretch of updates that were all sequence-level."""
    nll = meters["nll_loss"].avg
    return None if nll is None else utils.get_perplexity(nll)


@dataclass
class BaseConfig(FairseqDataclass):
    label_smoothing: float = flag(0.0, "label smoothing, as in label_smoothed_cross_entropy")
    fast_cpu: bool = flag(
        default=False,
        text="on a CPU, train with bfloat16 products if it has them, and with cheaper dropout",
    )
    plain_gpu: bool = flag(default=False, text=PLAIN_GPU_HELP)
    share_batches: bool = flag(
        default=False,
        text="deal the rows of each batch out among the ranks, so that more ranks keep the batch",
    )
    sentence_avg: bool = II("optimization.sentence_avg")


class BaseCriterion(FairseqCriterion):
    """A criterion that returns a summed loss, and logs the same summable keys for every batch."""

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
            log = {key: _as_tensor(value, like=loss) for key, value in log.items()}
        common = {
            "loss": loss.detach().clone(),
            "sample_size": sample_size + 0,  # A copy, since fairseq may zero a tensor in place.
            "ntokens": sample["ntokens"],
            "nsentences": len(sample["target"]),
        }
        # fairseq adds the ranks' logs up by position, not by key.
        return loss, sample_size, dict(sorted((common | log).items()))

    def compute(self, model: BaseFairseqModel, sample: Sample) -> Result:
        """Return the loss, the sample size, and a log with at least `nll_loss` and `nll_tokens`."""
        raise NotImplementedError

    def split_batch(self, sample: Sample, parts: int) -> list[Sample]:
        """Cut a batch into at most so many micro-batches, to fit a card or to share among ranks."""
        return split_batch(sample, parts, self.padding_idx)

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        log_ratio("loss", logging_outputs, "loss", per="sample_size")
        log_ratio("nll_loss", logging_outputs, "nll_loss", per="nll_tokens")
        if sum_logs(logging_outputs, "nll_tokens"):
            metrics.log_derived("ppl", _perplexity)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


def _as_tensor(value: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return like.new_full((), value, dtype=torch.double)
