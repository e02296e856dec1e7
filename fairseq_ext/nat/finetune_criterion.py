"""`nat_finetune`: reward the student for outputs that its teacher finds likely."""

from dataclasses import dataclass

import numpy as np
import torch
from fairseq.criterions import register_criterion
from fairseq.distributed.utils import get_global_rank
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.nat.fertility_criterion import FertilityConfig, FertilityCriterion, Pairs, longest
from fairseq_ext.nat.student.decoder import FertilityDecoder
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.teacher import read_outputs, read_sources, teacher_log_probs
from fairseq_ext.ops.fertility import (
    average_fertilities,
    make_decodable,
    sample_fertilities,
    word_probabilities,
)
from fairseq_ext.ops.padding import right_padded, unflatten
from fairseq_ext.ops.reward import CHUNK_ROWS, expected_score, reinforce
from fairseq_ext.ops.stretching import adjacent_repeats
from fairseq_ext.training.criterion import Log, Sample, check_range, flag, log_mean, total
from fairseq_ext.training.modes import evaluating


@dataclass
class FinetuneConfig(FertilityConfig):
    nat_lambda: float = flag(0.25, "the loss is (1 - lambda) * KD - lambda * (RL + BP)")
    nat_no_rl: bool = flag(False, "leave out RL, the reward for sampled fertilities")
    nat_no_bp: bool = flag(False, "leave out BP, the reward for the aligner's fertilities")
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

    def loss(self, model: FertilityTransformer, pairs: Pairs, sample: Sample) -> tuple[Tensor, Log]:
        cfg, decoder = self.cfg, model.decoder
        memory = read_sources(self.task.teacher.to(next(model.parameters())), pairs.sources)
        # KD is computed even when it is off: it is logged, and it keeps every parameter in use.
        kd, log = super().loss(model, pairs, sample)
        rl = bp = torch.zeros_like(kd)
        count = int(pairs.fertilities.sum())
        if not cfg.nat_no_bp and count:
            bp = self._reward(decoder, memory, pairs, pairs.fertilities)[0]
        if not cfg.nat_no_rl:
            rl = self._reinforce(decoder, memory, pairs, _uniforms(sample["id"], pairs.sources))
        for name, term in (("kd", kd), ("bp", bp), ("rl", rl)):
            log[name] = term.detach()
            log[f"{name}_tokens"] = 0 if getattr(cfg, f"nat_no_{name}") else count
        kd_weight = 0 if cfg.nat_no_kd else 1 - cfg.nat_lambda
        return kd_weight * kd - cfg.nat_lambda * (rl + bp), log

    def _limit(self, decoder: FertilityDecoder) -> int:
        return min(decoder.max_positions(), self.task.teacher.max_decoder_positions())

    def _reward(
        self, decoder: FertilityDecoder, memory: Tensor, pairs: Pairs, fertilities: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The batch's summed reward, with its gradient, and each row's mean reward for a token."""
        copies = decoder.copies(fertilities, pairs.encoded.real, self._limit(decoder))
        features, real = decoder(pairs.encoded, copies, longest(copies))
        size = max(CHUNK_ROWS // real.size(1), 1)
        chunks = zip(features.split(size), real.split(size), strict=True)
        outputs = torch.cat([decoder.best_tokens(*chunk)[0] for chunk in chunks])
        if decoder.variant.spare_copies:  # The teacher reads what decoding would leave.
            real = real & ~adjacent_repeats(outputs)
            outputs = outputs.masked_fill(~real, self.padding_idx).gather(1, right_padded(~real))
        torch.clear_autocast_cache()  # The output layer was just cast without a gradient.
        teacher = self.task.teacher
        read = read_outputs(teacher, pairs.sources, memory, outputs)[outputs != self.padding_idx]
        summed, each = expected_score(
            features[real],
            decoder.output_projection.weight,
            lambda rows: teacher_log_probs(teacher, read[None, rows])[0],
        )
        return summed, unflatten(each, real, 0).sum(dim=1) / real.sum(dim=1).clamp(min=1)

    def _reinforce(
        self, decoder: FertilityDecoder, memory: Tensor, pairs: Pairs, uniforms: Tensor
    ) -> Tensor:
        """`uniforms` is [batch, source]. The average fertilities' reward is the baseline."""
        lengths = pairs.encoded.real.sum(dim=1)
        probabilities = word_probabilities(pairs.logits, lengths)
        with evaluating(decoder):
            drawn = sample_fertilities(probabilities, uniforms[:, None])
            tried = torch.cat([drawn, average_fertilities(probabilities)[:, None]], dim=1)
            tried = make_decodable(tried, probabilities[..., 0], lengths, self._limit(decoder))
            sampled, average = (
                self._reward(decoder, memory, pairs, fertilities)[1]
                for fertilities in tried.unbind(1)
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


def _uniforms(ids: Tensor, like: Tensor) -> Tensor:
    """fairseq gives torch the same seed on all ranks, so the rank and the batch are added to it."""
    generator = np.random.default_rng([torch.initial_seed(), get_global_rank(), *ids.tolist()])
    return torch.from_numpy(generator.random(tuple(like.shape), np.float32)).to(like.device)
