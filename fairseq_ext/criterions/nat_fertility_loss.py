"""`nat_fertility_loss`: translation cross-entropy plus fertility cross-entropy."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from fairseq.criterions import register_criterion
from torch import Tensor

from fairseq_ext.criterions.base import (
    BaseConfig,
    BaseCriterion,
    Log,
    Result,
    Sample,
    check_range,
    flag,
    log_mean,
    total,
)
from fairseq_ext.errors import InputError
from fairseq_ext.models.decoder import Encoded
from fairseq_ext.models.modes import evaluating
from fairseq_ext.ops import NO_TOKEN, linear_unlikelihood_loss
from fairseq_ext.ops.candidates import neighbor_candidates
from fairseq_ext.ops.glancing import reveal
from fairseq_ext.ops.padding import right_padded, unflatten


@dataclass
class FertilityConfig(BaseConfig):
    nat_glancing: float = flag(0.0, "target tokens revealed to the decoder for each of its errors")
    nat_repeat_alpha: float = flag(0.0, "weight of unlikelihood on the neighbouring target tokens")


class Pairs(NamedTuple):
    """A batch on its way through the model. All rows are padded on the right."""

    sources: Tensor
    """[batch, source]"""
    encoded: Encoded
    logits: Tensor
    """[batch, source, classes]"""
    fertilities: Tensor
    """[batch, source], the aligner's; all 0 for an unfit pair, which counts for BLEU alone."""
    targets: Tensor
    """[target tokens], row after row"""


@register_criterion("nat_fertility_loss", dataclass=FertilityConfig)
class FertilityCriterion(BaseCriterion):
    """The decoder is fed the aligner's fertilities, and the predictor learns them."""

    needs_fertilities = True

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(cfg, task)
        check_range(cfg, "nat_glancing", 0, 1)
        check_range(cfg, "nat_repeat_alpha", 0)

    def compute(self, model: Any, sample: Sample) -> Result:
        if not hasattr(model, "fertility_predictor") or "fertilities" not in sample:
            raise InputError(
                "this criterion needs --task translation_distill and a nat_fertility --arch"
            )
        sources = sample["net_input"]["src_tokens"]
        order = right_padded(sources == self.padding_idx)
        sources, fertilities = sources.gather(1, order), sample["fertilities"].gather(1, order)
        fitted = fertilities.any(dim=1, keepdim=True)
        targets = sample["target"][(sample["target"] != self.padding_idx) & fitted]
        loss, log = model(
            sources,
            lambda encoded, logits: self.loss(
                model, Pairs(sources, encoded, logits, fertilities, targets), sample
            ),
        )
        return loss, len(sources) if self.cfg.sentence_avg else len(targets), log

    def loss(self, model: Any, pairs: Pairs, sample: Sample) -> tuple[Tensor, Log]:
        revealed = self._glance(model.decoder, pairs) if self.glances(model) else None
        features, real = model.decoder(pairs.encoded, pairs.fertilities, revealed=revealed)
        return self.likelihood(
            model, pairs, features, real, real if revealed is None else real & (revealed < 0)
        )

    def glances(self, model: Any) -> bool:
        return model.training and self.cfg.nat_glancing > 0

    def _glance(self, decoder: Any, pairs: Pairs) -> Tensor:
        """[batch, target] tokens to reveal."""
        with evaluating(decoder):
            features, real = decoder(pairs.encoded, pairs.fertilities)
            guesses = unflatten(decoder.output_layer(features[real]).argmax(dim=1), real, NO_TOKEN)
        return reveal(guesses, unflatten(pairs.targets, real, NO_TOKEN), self.cfg.nat_glancing)

    def likelihood(
        self, model: Any, pairs: Pairs, features: Tensor, real: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Log]:
        """Both cross-entropies, from the decoder's result. `hidden` marks the targets to score."""
        targets, alpha = unflatten(pairs.targets, real, NO_TOKEN), self.cfg.nat_repeat_alpha
        translation = linear_unlikelihood_loss(
            features[hidden],
            model.decoder.output_projection.weight,
            targets[hidden],
            neighbor_candidates(targets)[hidden] if alpha else None,
            alpha=alpha,
            label_smoothing=self.cfg.label_smoothing,
        )
        scored = pairs.encoded.real & pairs.fertilities.any(dim=1, keepdim=True)
        logits, fertilities = pairs.logits[scored].float(), pairs.fertilities[scored]
        fertility_loss = F.cross_entropy(logits, fertilities, reduction="sum")
        count = int(hidden.sum())
        log = {
            "nll_loss": translation.nll,
            "nll_tokens": count,
            "ul_loss": translation.penalty,
            "ul_tokens": count if alpha else 0,
            "revealed": len(pairs.targets) - count,
            "glanced_tokens": len(pairs.targets) if self.glances(model) else 0,
            "fertility_loss": fertility_loss.detach(),
            "fertility_correct": (logits.argmax(dim=1) == fertilities).sum(),
            "fertility_tokens": len(fertilities),
        }
        return translation.loss + fertility_loss, log

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        logs, tokens = logging_outputs, total(logging_outputs, "fertility_tokens")
        log_mean("fertility_loss", total(logs, "fertility_loss"), tokens)
        log_mean("fertility_acc", total(logs, "fertility_correct"), tokens, unit=1)
        log_mean("ul_loss", total(logs, "ul_loss"), total(logs, "ul_tokens"))
        log_mean("revealed", total(logs, "revealed"), total(logs, "glanced_tokens"), unit=1)
