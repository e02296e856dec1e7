"""`nat_fertility_loss`: translation cross-entropy plus fertility cross-entropy."""

from typing import Any

import torch.nn.functional as F
from fairseq.criterions import register_criterion
from torch import Tensor

from fairseq_ext.criterions.base import (
    BaseConfig,
    BaseCriterion,
    Log,
    Result,
    Sample,
    log_mean,
    total,
)
from fairseq_ext.errors import InputError
from fairseq_ext.ops import linear_unlikelihood_loss


@register_criterion("nat_fertility_loss", dataclass=BaseConfig)
class FertilityCriterion(BaseCriterion):
    """The decoder is fed the aligner's fertilities, and the predictor learns them."""

    needs_fertilities = True

    def compute(self, model: Any, sample: Sample) -> Result:
        if not hasattr(model, "fertility_predictor") or "fertilities" not in sample:
            raise InputError(
                "nat_fertility_loss needs --task translation_distill and a nat_fertility --arch"
            )
        sources, fertilities = sample["net_input"]["src_tokens"], sample["fertilities"]
        fitted = fertilities.any(dim=1, keepdim=True)  # Unfit pairs count for BLEU alone.
        targets = sample["target"][(sample["target"] != self.padding_idx) & fitted]
        scored: Tensor = (sources != self.padding_idx) & fitted

        features, logits, weight = model(sources, fertilities)
        translation = linear_unlikelihood_loss(
            features, weight, targets, None, label_smoothing=self.cfg.label_smoothing
        )
        logits, fertilities = logits[scored].float(), fertilities[scored]
        fertility_loss = F.cross_entropy(logits, fertilities, reduction="sum")
        log = {
            "nll_loss": translation.nll,
            "nll_tokens": len(targets),
            "fertility_loss": fertility_loss.detach(),
            "fertility_correct": (logits.argmax(dim=1) == fertilities).sum(),
            "fertility_tokens": len(fertilities),
        }
        sample_size = len(sources) if self.cfg.sentence_avg else len(targets)
        return translation.loss + fertility_loss, sample_size, log

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        tokens = total(logging_outputs, "fertility_tokens")
        log_mean("fertility_loss", total(logging_outputs, "fertility_loss"), tokens)
        log_mean("fertility_acc", total(logging_outputs, "fertility_correct"), tokens, unit=1)
