"""`nat_finetune`: reward the student for outputs that its teacher finds likely."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from fairseq.criterions import register_criterion
from fairseq.distributed.utils import get_global_rank
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag
from fairseq_ext.nat.student.decoder import FertilityDecoder
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.teacher.model import TeacherReading, log_probs
from fairseq_ext.nat.training.fertility_criterion import (
    FertilityConfig,
    FertilityCriterion,
    Pairs,
    most_copies,
    output_width,
)
from fairseq_ext.ops.chunks import CPU_ROWS, GPU_BYTES
from fairseq_ext.ops.fertility import (
    average_fertilities,
    make_decodable,
    sample_fertilities,
    word_probabilities,
)
from fairseq_ext.ops.reward import expected_score, reinforce
from fairseq_ext.ops.selection import Selection, count
from fairseq_ext.ops.spare import is_filler, without_fillers
from fairseq_ext.training.criterion import Log, Sample, check_range, log_mean, total
from fairseq_ext.training.modes import evaluating

_Read = Callable[[Tensor], Tensor]
"""From [batch, target] outputs to the teacher's features."""


@dataclass
class FinetuneConfig(FertilityConfig):
    nat_lambda: float = flag(0.25, "the loss is (1 - lambda) * KD - lambda * (RL + BP)")
    nat_no_rl: bool = flag(False, "leave out RL, the reward for sampled fertilities")
    nat_no_bp: bool = flag(False, "leave out BP, which is off anyway with spare copies")
    nat_no_kd: bool = flag(False, "leave out KD, the loss of nat_fertility_loss")
    nat_rl_scale: float = flag(0.1, "scale of RL's reward")


@register_criterion("nat_finetune", dataclass=FinetuneConfig)
class FinetuneCriterion(FertilityCriterion):
    cfg: FinetuneConfig

    def __init__(self, cfg: FinetuneConfig, task: FairseqTask) -> None:
        super().__init__(cfg, task)
        check_range(cfg, "nat_lambda", 0, 1)
        check_range(cfg, "nat_rl_scale", 0)
        if cfg.nat_no_rl and cfg.nat_no_bp and cfg.nat_no_kd:
            raise InputError("--nat-no-rl, --nat-no-bp and --nat-no-kd together leave no loss")
        if getattr(task, "teacher", None) is None:
            raise InputError("nat_finetune needs --task translation_distill and a --teacher")
        self._reading = TeacherReading(task.teacher)

    def loss(self, model: FertilityTransformer, pairs: Pairs, sample: Sample) -> tuple[Tensor, Log]:
        cfg = self.cfg
        decoder = model.decoder
        read = self._reading.of(pairs.sources, model)
        # KD is computed even when it is off: it is logged, and it keeps every parameter in use.
        kd, log = super().loss(model, pairs, sample)
        rl = bp = torch.zeros_like(kd)
        tokens = count(pairs.fertilities)
        # BP costs a student with spare copies several BLEU points.
        used = {"bp": not (cfg.nat_no_bp or decoder.variant.spare_copies)}
        used |= {"kd": not cfg.nat_no_kd, "rl": not cfg.nat_no_rl}
        if not any(used.values()):
            raise InputError("a student with spare copies takes no BP, so give it RL or KD")
        if used["bp"]:
            limit = min(self._limit(decoder), most_copies(decoder, pairs))
            copies = decoder.copies(pairs.fertilities, pairs.sources, limit)
            width = output_width(copies, limit, limit)
            bp = self._reward(model, read, pairs, copies, width)[0]
        if not cfg.nat_no_rl:
            lines = sample["lines"] if "lines" in sample else sample["id"].tolist()
            rl = self._reinforce(model, read, pairs, _uniforms(lines, pairs.sources))
        for name, term in (("kd", kd), ("bp", bp), ("rl", rl)):
            log[name] = term.detach()
            log[f"{name}_tokens"] = tokens if used[name] else 0
        kd_weight = 0 if cfg.nat_no_kd else 1 - cfg.nat_lambda
        return kd_weight * kd - cfg.nat_lambda * (rl + bp), log

    def _limit(self, decoder: FertilityDecoder) -> int:
        return min(decoder.max_positions(), self._reading.teacher.max_length - 1)

    def _reward(
        self, model: FertilityTransformer, read: _Read, pairs: Pairs, copies: Tensor, width: int
    ) -> tuple[Tensor, Tensor]:
        """The batch's summed reward, with its gradient, and each row's mean reward for a token."""
        decoder = model.decoder
        features, real = model.decode_features(pairs.encoded, copies, width)
        rows = CPU_ROWS if real.is_cpu else GPU_BYTES // (4 * len(decoder.dictionary))
        size = max(rows // width, 1)
        chunks = zip(*(x.split(size) for x in (features, real, pairs.encoded.tokens)), strict=True)
        outputs = torch.cat([decoder.choose(*chunk).outputs for chunk in chunks])
        if decoder.variant.spare_copies:  # The teacher reads what decoding would leave.
            real = real & ~is_filler(outputs, decoder.dictionary.bos())
            outputs = without_fillers(outputs, decoder.dictionary.bos(), self.padding_idx)
        torch.clear_autocast_cache()  # The output layer was just cast without a gradient.
        teacher = self._reading.teacher
        written = Selection(real)
        # Each token's features go back to the position that it was written at.
        places = (real.long().cumsum(dim=1) - 1).clamp(min=0)[..., None]
        seen = written.rows(read(outputs).take_along_dim(places, dim=1))
        counted = written.rows(real, False)[:, None]
        words = slice(1 if decoder.variant.blank else 0, None)  # The teacher knows no blank.

        def scores(rows: slice) -> Tensor:
            return log_probs(teacher, seen[rows])[:, words].mul_(counted[rows])

        weight = decoder.output_projection.weight[words]
        summed, each = expected_score(written.rows(features), weight, scores)
        return summed, written.restore(each, 0).sum(dim=1) / real.sum(dim=1).clamp(min=1)

    def _reinforce(
        self, model: FertilityTransformer, read: _Read, pairs: Pairs, uniforms: Tensor
    ) -> Tensor:
        """`uniforms` is [batch, source]. The average fertilities' reward is the baseline."""
        decoder = model.decoder
        lengths = pairs.encoded.real.sum(dim=1)
        probabilities = word_probabilities(pairs.logits, lengths)
        with evaluating(model):
            drawn = sample_fertilities(probabilities, uniforms[:, None])
            tried = torch.cat([drawn, average_fertilities(probabilities)[:, None]], dim=1)
            tried = make_decodable(tried, probabilities[..., 0], lengths, self._limit(decoder))
            tried = decoder.copies(tried, pairs.sources[:, None], self._limit(decoder))
            # No shape bounds a sample's length, so here a GPU makes the host wait.
            widths = tried.sum(dim=2).amax(dim=0).tolist()
            sampled, average = (
                self._reward(model, read, pairs, copies, width)[1]
                for copies, width in zip(tried.unbind(1), widths, strict=True)
            )
        # A reward summed over the output would pay for short outputs, as every term is negative.
        advantages = self.cfg.nat_rl_scale * pairs.fertilities.sum(dim=1) * (sampled - average)
        chances = probabilities.gather(2, drawn.transpose(1, 2)).clamp(min=1e-30)
        return reinforce(advantages, chances.log().sum(dim=(1, 2)))

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        for name, shown in (("kd", "kd_loss"), ("bp", "bp_reward"), ("rl", "rl_advantage")):
            log_mean(shown, total(logging_outputs, name), total(logging_outputs, f"{name}_tokens"))


def _uniforms(lines: Sequence[int], like: Tensor) -> Tensor:
    """fairseq gives torch the same seed on all ranks, so the rank and the batch are added to it."""
    generator = np.random.default_rng([torch.initial_seed(), get_global_rank(), *lines])
    return torch.from_numpy(generator.random(tuple(like.shape), np.float32)).to(
        like.device, non_blocking=True
    )
