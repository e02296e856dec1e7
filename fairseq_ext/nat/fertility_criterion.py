"""`nat_fertility_loss`: translation cross-entropy plus fertility cross-entropy."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fairseq.criterions import register_criterion
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.nat.student.decoder import FertilityDecoder
from fairseq_ext.nat.student.encoder import Encoded
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.ops import NO_TOKEN, linear_unlikelihood_loss
from fairseq_ext.ops.candidates import neighbor_candidates
from fairseq_ext.ops.fertility import make_decodable, running_fertilities, word_probabilities
from fairseq_ext.ops.glancing import reveal
from fairseq_ext.ops.padding import right_padded
from fairseq_ext.ops.selection import Selection, count
from fairseq_ext.ops.stretching import evenness, stretch
from fairseq_ext.training.criterion import (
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
from fairseq_ext.training.modes import evaluating

_LONGEST_FIT = 1.5  # Predicted copies may be this many times the aligner's.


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
    """[batch, target], with `NO_TOKEN` for padding and for an unfit pair"""


@register_criterion("nat_fertility_loss", dataclass=FertilityConfig)
class FertilityCriterion(BaseCriterion):
    """The decoder is fed the aligner's fertilities, and the predictor learns them."""

    cfg: FertilityConfig
    needs_fertilities = True

    def __init__(self, cfg: FertilityConfig, task: FairseqTask) -> None:
        super().__init__(cfg, task)
        check_range(cfg, "nat_glancing", 0, 1)
        check_range(cfg, "nat_repeat_alpha", 0)

    def compute(self, model: FertilityTransformer, sample: Sample) -> Result:
        if not hasattr(model, "fertility_predictor") or "fertilities" not in sample:
            raise InputError(
                "this criterion needs --task translation_distill and a nat_fertility --arch"
            )
        sources = sample["net_input"]["src_tokens"]
        order = right_padded(sources == self.padding_idx)
        sources, fertilities = sources.gather(1, order), sample["fertilities"].gather(1, order)
        targets = sample["target"].gather(1, right_padded(sample["target"] == self.padding_idx))
        real = (targets != self.padding_idx) & fertilities.any(dim=1, keepdim=True)
        targets = targets.masked_fill(~real, NO_TOKEN)
        targets = targets[
            :, : output_width(fertilities, targets.size(1), model.decoder.max_positions())
        ]
        loss, log = model(
            sources,
            lambda encoded, logits: self.loss(
                model, Pairs(sources, encoded, logits, fertilities, targets), sample
            ),
        )
        return loss, len(sources) if self.cfg.sentence_avg else count(real), log

    def loss(self, model: FertilityTransformer, pairs: Pairs, sample: Sample) -> tuple[Tensor, Log]:
        decoder, alpha = model.decoder, self.cfg.nat_repeat_alpha
        copies, targets, revealed = self._lesson(decoder, pairs)
        features, real = decoder(pairs.encoded, copies, targets.size(1), revealed=revealed)
        hidden = Selection(real if revealed is None else real & (revealed < 0))
        translation = linear_unlikelihood_loss(
            hidden.rows(features),
            decoder.output_projection.weight,
            hidden.rows(targets, NO_TOKEN),
            hidden.rows(neighbor_candidates(targets), NO_TOKEN) if alpha else None,
            alpha=alpha,
            label_smoothing=self.cfg.label_smoothing,
        )
        scored = Selection(pairs.encoded.real & pairs.fertilities.any(dim=1, keepdim=True))
        logits = scored.rows(pairs.logits).float()
        fertilities = scored.rows(pairs.fertilities, NO_TOKEN)
        fertility_loss = F.cross_entropy(logits, fertilities, reduction="sum")
        tokens = count(hidden.mask)
        log = {
            "nll_loss": translation.nll,
            "nll_tokens": tokens,
            "ul_loss": translation.penalty,
            "ul_tokens": tokens if alpha else 0,
            "revealed": real.sum() - tokens,
            "glanced_tokens": 0 if revealed is None else real.sum(),
            "fertility_loss": fertility_loss.detach(),
            "fertility_correct": (logits.argmax(dim=1) == fertilities).sum(),
            "fertility_tokens": count(scored.mask),
        }
        return translation.loss + fertility_loss, log

    def _lesson(
        self, decoder: FertilityDecoder, pairs: Pairs
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The copies [batch, source], each output's target, and the targets to reveal, if any."""
        glances, stretches = (
            decoder.training and self.cfg.nat_glancing,
            decoder.variant.spare_copies,
        )
        copies = _copies(decoder, pairs)
        targets, revealed = pairs.targets, None
        if glances or stretches:
            bound = int(most_copies(decoder, pairs) * (_LONGEST_FIT if stretches else 1))
            width = output_width(copies, bound, decoder.max_positions())
            with evaluating(decoder):
                features, real = decoder(pairs.encoded, copies, width)
                if stretches:
                    words = decoder.output_projection.weight[targets.clamp(min=0)]
                    with torch.autocast(words.device.type, enabled=False):
                        scores = features.float() @ words.float().mT
                    targets = stretch(scores + evenness(targets, real), targets, real)
                if glances:
                    outputs = Selection(real)
                    guesses = decoder.output_layer(outputs.rows(features)).argmax(dim=1)
                    revealed = reveal(outputs.restore(guesses, NO_TOKEN), targets, glances)
        return copies, targets, revealed

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        logs, tokens = logging_outputs, total(logging_outputs, "fertility_tokens")
        log_mean("fertility_loss", total(logs, "fertility_loss"), tokens)
        log_mean("fertility_acc", total(logs, "fertility_correct"), tokens, unit=1)
        log_mean("ul_loss", total(logs, "ul_loss"), total(logs, "ul_tokens"))
        log_mean("revealed", total(logs, "revealed"), total(logs, "glanced_tokens"), unit=1)


def output_width(copies: Tensor, bound: int, limit: int) -> int:
    """The decoder's width for [batch, source] copies.

    A GPU would have to wait for their longest sum, so it takes a bound that the shapes give.
    """
    return max(int(copies.sum(dim=1).max()), 1) if copies.is_cpu else min(bound, limit)


def most_copies(decoder: FertilityDecoder, pairs: Pairs) -> int:
    """A bound on the copies from the aligner's fertilities, with one to spare for rounding."""
    spare = decoder.variant.spare_copies * (pairs.sources.size(1) - 1)
    return pairs.targets.size(1) + (math.ceil(spare) + 1 if spare else 0)


def _copies(decoder: FertilityDecoder, pairs: Pairs) -> Tensor:
    """From the aligner's fertilities. With spare copies, from the predicted ones where they fit."""
    real, limit = pairs.encoded.real, decoder.max_positions()
    aligned = decoder.copies(pairs.fertilities, real, limit)
    if not decoder.variant.spare_copies:
        return aligned
    lengths, needed = real.sum(dim=1), pairs.fertilities.sum(dim=1)
    probabilities = word_probabilities(pairs.logits.detach(), lengths)
    predicted = running_fertilities(probabilities)[:, None]
    predicted = make_decodable(predicted, probabilities[..., 0], lengths, limit)[:, 0]
    predicted = decoder.copies(predicted, real, limit)
    # An untrained predictor asks for some 25 copies a token, so too long is no fit either.
    size = predicted.sum(dim=1)
    fits = (needed > 1) & (needed <= size) & (size <= _LONGEST_FIT * aligned.sum(dim=1))
    if decoder.training:  # Half of the rows keep the aligner's, so that fertilities still steer.
        fits &= torch.rand(len(fits), device=fits.device) >= 0.5
    return torch.where(fits[:, None], predicted, aligned)
