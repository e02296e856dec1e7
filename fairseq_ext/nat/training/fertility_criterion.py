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
from fairseq_ext.flags import flag
from fairseq_ext.nat.student.decoder import FertilityDecoder
from fairseq_ext.nat.student.encoder import Encoded
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.ops import NO_TOKEN, linear_unlikelihood_loss
from fairseq_ext.ops.candidates import neighbor_candidates
from fairseq_ext.ops.ctc import ctc_posteriors, with_room
from fairseq_ext.ops.fertility import (
    MAX_FERTILITY,
    make_decodable,
    running_fertilities,
    word_probabilities,
)
from fairseq_ext.ops.glancing import reveal
from fairseq_ext.ops.padding import right_padded
from fairseq_ext.ops.selection import Selection, count
from fairseq_ext.training.criterion import (
    BaseConfig,
    BaseCriterion,
    Log,
    Result,
    Sample,
    check_range,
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
    """[batch, source], the aligner's; all 0 for an unfit pair, which counts for BLEU alone.
    With spare copies they include the blanks that the target needs."""
    targets: Tensor
    """[batch, target], with `NO_TOKEN` for padding and for an unfit pair"""
    longest: int
    """A bound on the sum of a row's fertilities, which the host knows."""


@register_criterion("nat_fertility_loss", dataclass=FertilityConfig)
class FertilityCriterion(BaseCriterion):
    """The decoder is fed the aligner's fertilities, and the predictor learns them."""

    cfg: FertilityConfig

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
        sources = sources.gather(1, order)
        fertilities = sample["fertilities"].gather(1, order)
        targets = sample["target"].gather(1, right_padded(sample["target"] == self.padding_idx))
        targets = targets.masked_fill(targets == self.padding_idx, NO_TOKEN)
        limit = model.decoder.max_positions()
        blanks = 0
        if model.decoder.variant.spare_copies:
            blanks = sample.get("most_doubles", targets.size(1))
            fertilities = with_room(fertilities, targets)
            fertilities = fertilities * (fertilities.sum(dim=1, keepdim=True) <= limit)
        real = (targets != NO_TOKEN) & fertilities.any(dim=1, keepdim=True)
        targets = targets.masked_fill(~real, NO_TOKEN)
        targets = targets[:, : output_width(real, targets.size(1), limit)]
        given = fertilities, targets, targets.size(1) + blanks
        loss, log = model(
            sources,
            lambda found, logits: self.loss(model, Pairs(sources, found, logits, *given), sample),
        )
        return loss, len(sources) if self.cfg.sentence_avg else count(real), log

    def loss(self, model: FertilityTransformer, pairs: Pairs, sample: Sample) -> tuple[Tensor, Log]:
        decoder = model.decoder
        alpha = self.cfg.nat_repeat_alpha
        copies, width, targets, revealed = self._decoder_inputs(model, pairs)
        features, real = model.decode_features(pairs.encoded, copies, width, revealed=revealed)
        hidden = real if revealed is None else real & (revealed < 0)
        taught = Selection(hidden)
        gain = features.new_zeros((), dtype=torch.float32)
        if decoder.variant.spare_copies:  # An alignment runs through revealed positions too.
            taught = Selection(real)
            targets, gain = _spell(decoder, features, real, pairs.targets)
        smoothing = self.cfg.label_smoothing
        weight = decoder.output_projection.weight
        translation = linear_unlikelihood_loss(
            taught.rows(features),
            weight,
            taught.rows(targets, NO_TOKEN),
            taught.rows(neighbor_candidates(targets), NO_TOKEN) if alpha else None,
            alpha=alpha,
            label_smoothing=smoothing,
        )
        loss = translation.loss - (1 - smoothing - smoothing / (len(weight) - 1)) * gain
        scored = Selection(pairs.encoded.real & pairs.fertilities.any(dim=1, keepdim=True))
        logits = scored.rows(pairs.logits).float()
        fertilities = scored.rows(pairs.fertilities.clamp(max=MAX_FERTILITY), NO_TOKEN)
        fertility_loss = F.cross_entropy(logits, fertilities, reduction="sum")
        tokens = count(pairs.targets != NO_TOKEN if decoder.variant.spare_copies else hidden)
        log = {
            "nll_loss": translation.nll - gain.detach(),
            "nll_tokens": tokens,
            "ul_loss": translation.penalty,
            "ul_tokens": tokens if alpha else 0,
            "revealed": real.sum() - hidden.sum(),
            "glanced_tokens": 0 if revealed is None else real.sum(),
            "fertility_loss": fertility_loss.detach(),
            "fertility_correct": (logits.argmax(dim=1) == fertilities).sum(),
            "fertility_tokens": count(scored.mask),
        }
        return loss + fertility_loss, log

    def _decoder_inputs(
        self, model: FertilityTransformer, pairs: Pairs
    ) -> tuple[Tensor, int, Tensor, Tensor | None]:
        """The copies [batch, source], their width, the targets, and those to reveal, if any."""
        decoder = model.decoder
        variant = decoder.variant
        glances = decoder.training and self.cfg.nat_glancing
        bound = int(most_copies(decoder, pairs) * (_LONGEST_FIT if variant.spare_copies else 1))
        copies = _copies(decoder, pairs, min(bound, decoder.max_positions()))
        width = output_width(copies, bound, decoder.max_positions())
        targets = pairs.targets
        revealed = None
        if glances:
            with evaluating(model):
                features, real = model.decode_features(pairs.encoded, copies, width)
                if variant.spare_copies:
                    targets = _spell(decoder, features, real, targets)[0]
                outputs = Selection(real)
                guesses = decoder.output_layer(outputs.rows(features)).argmax(dim=1)
                revealed = reveal(outputs.restore(guesses, NO_TOKEN), targets, glances)
        return copies, width, targets, revealed

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        logs = logging_outputs
        tokens = total(logging_outputs, "fertility_tokens")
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
    """A bound on the copies from the aligner's fertilities, with one to spare for rounding.

    With a blank, a run of words that have no link can ask for more. Training then cuts those.
    """
    spare = decoder.variant.spare_copies * (pairs.sources.size(1) - 1)
    return pairs.longest + (math.ceil(spare) + 1 if spare else 0)


def _scores(decoder: FertilityDecoder, features: Tensor, tokens: Tensor) -> Tensor:
    """The logits [batch, output, tokens] of each row's own [batch, tokens] alone."""
    words = F.embedding(tokens.clamp(min=0), decoder.output_projection.weight)
    with torch.autocast(words.device.type, enabled=False):
        return features.float() @ words.float().mT


def _spell(
    decoder: FertilityDecoder, features: Tensor, real: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Each position's likeliest symbol [batch, output] among the targets' alignments, and a gain.

    The CTC loss is the cross-entropy of those symbols, less the gain: the log of how much likelier
    all alignments are together. The softmax's divisor cancels in it, so it needs few logits.
    """
    symbols = F.pad(targets, (1, 0), value=decoder.dictionary.bos())
    scores = _scores(decoder, features, symbols)
    total, shares = ctc_posteriors(scores, targets, real)
    best = shares.argmax(dim=2)
    own = torch.where(real, scores.gather(2, best[..., None])[..., 0], 0).sum(dim=1)
    gain = (total - own).sum() + ((scores - scores.detach()) * shares).sum()
    return symbols.gather(1, best).masked_fill(~real, NO_TOKEN), gain


def _copies(decoder: FertilityDecoder, pairs: Pairs, bound: int) -> Tensor:
    """From the aligner's fertilities. With spare copies, from the predicted ones where they fit."""
    real = pairs.encoded.real
    limit = decoder.max_positions()
    aligned = decoder.copies(pairs.fertilities, pairs.sources, bound)
    if not decoder.variant.spare_copies:
        return aligned
    lengths = real.sum(dim=1)
    needed = pairs.fertilities.sum(dim=1)
    probabilities = word_probabilities(pairs.logits.detach(), lengths)
    predicted = running_fertilities(probabilities)[:, None]
    predicted = make_decodable(predicted, probabilities[..., 0], lengths, limit)[:, 0]
    predicted = decoder.copies(predicted, pairs.sources, limit)
    # An untrained predictor asks for some 25 copies a token, so too long is no fit either.
    size = predicted.sum(dim=1)
    fits = (
        (needed > 1)
        & (needed <= size)
        & (size <= (_LONGEST_FIT * aligned.sum(dim=1)).clamp(max=bound))
    )
    if decoder.training:  # Half of the rows keep the aligner's, so that fertilities still steer.
        fits &= torch.rand(len(fits), device=fits.device) >= 0.5
    return torch.where(fits[:, None], predicted, aligned)
