"""`unlikelihood_seq`: a penalty on the repeats in the model's own continuations."""

from dataclasses import dataclass
from typing import Any, Optional

import torch
from fairseq.criterions import register_criterion
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import II
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag
from fairseq_ext.generate.rules import GREEDY
from fairseq_ext.models.training import autoregressive, with_features
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.candidates import onsets
from fairseq_ext.ops.loops import RULE_NGRAM
from fairseq_ext.ops.pairwise import leads, pairwise_penalty
from fairseq_ext.ops.selection import Selection, among
from fairseq_ext.training.criterion import (
    Log,
    Result,
    Sample,
    check_range,
    fill_defaults,
    log_mean,
    total,
)
from fairseq_ext.training.modes import without_dropout
from fairseq_ext.unlikelihood.detour import Detours
from fairseq_ext.unlikelihood.reference_model import ReferenceModel
from fairseq_ext.unlikelihood.rollout import Rollout
from fairseq_ext.unlikelihood.rules import NGRAM, Continuations, find_rule
from fairseq_ext.unlikelihood.token_criterion import TokenConfig, TokenCriterion

# Every batch logs every key, or ranks could not add their logs up.
_NO_TOKEN_LOG = {"nll_loss": 0.0, "nll_tokens": 0, "ul_loss": 0.0, "ul_tokens": 0}
_NO_SEQUENCE_LOG = {"seq_loss": 0.0, "kl_loss": 0.0, "seq_tokens": 0, "kl_tokens": 0}


@dataclass
class SequenceConfig(TokenConfig):
    ul_seq_rate: Optional[float] = flag(
        None, "the share of updates that are sequence-level: 0.5, or for chat 1"
    )
    ul_candidates: Optional[str] = flag(
        None,
        "which positions of a continuation are penalised: repeat (the default), random, "
        "completion, loop (the default for chat), or a rule that your --user-dir registers",
    )
    ul_ngram: Optional[int] = flag(
        None, f"the length of the n-grams that may not come twice: 4, or for loop {RULE_NGRAM}"
    )
    ul_penalize_prob: float = flag(0.1, "for random: the chance that a position is penalised")
    ul_count_prefix: bool = flag(False, "the prefix's n-grams count as seen")
    ul_onsets_only: bool = flag(False, "penalise only where a repeat begins")
    ul_detour_prob: float = flag(0.5, "for completion: the chance that decoding avoids the repeat")
    ul_pairwise: bool = flag(
        False, "weigh a repeat against the best other token alone, as loop always does"
    )
    ul_loop_window: int = flag(2, "for loop: penalise the weakest of each so many marked tokens")
    ul_seq_weight: Optional[float] = flag(
        None, "weight of the sequence-level penalty: 1, or for chat 2"
    )
    ul_joint: bool = flag(False, "sequence-level updates take the token-level loss too")
    ul_prefixes_per_row: Optional[int] = flag(None, "default: one for each prefix + continuation")
    ul_kl_weight: Optional[float] = flag(
        None, "weight of the KL divergence from the starting model: 0, or for chat 1"
    )
    ul_kl_model: Optional[str] = flag(None, "the starting model (default: --finetune-from-model)")
    finetune_from_model: Optional[str] = II("checkpoint.finetune_from_model")
    train_subset: str = II("dataset.train_subset")


@register_criterion("unlikelihood_seq", dataclass=SequenceConfig)
class SequenceCriterion(TokenCriterion):
    """It has the public methods of `TokenCriterion`."""

    Config = SequenceConfig
    cfg: Any  # A `SequenceConfig`, with its defaults filled in.

    def __init__(self, cfg: SequenceConfig, task: FairseqTask) -> None:
        super().__init__(cfg, task)
        fill_defaults(
            cfg, ul_seq_rate=0.5, ul_candidates="repeat", ul_seq_weight=1.0, ul_kl_weight=0.0
        )
        self._rule = find_rule(str(cfg.ul_candidates))
        fill_defaults(cfg, ul_ngram=self._rule.ngram or NGRAM)
        for name in ("ul_seq_rate", "ul_penalize_prob", "ul_detour_prob"):
            check_range(cfg, name, 0, 1)
        for name in ("ul_ngram", "ul_loop_window", "ul_prefixes_per_row"):
            check_range(cfg, name, 1)
        for name in ("ul_seq_weight", "ul_kl_weight"):
            check_range(cfg, name, 0)
        if self._rule.ngram and not cfg.ul_count_prefix:
            check_range(cfg, "ul_continuation_length", self.cfg.ul_ngram + 1)
        if cfg.ul_count_prefix and self._rule.finds_loops:
            raise InputError(
                "--ul-candidates loop allows quotations, so takes no --ul-count-prefix"
            )
        self._ref_model = None
        if cfg.ul_kl_weight:
            start = self.rollouts.load_reference(cfg.ul_kl_model, cfg.finetune_from_model)
            self._ref_model = ReferenceModel(start)

    def objective(self, model: BaseFairseqModel, sample: Sample) -> Result:
        cfg = self.cfg
        rollout = None
        if self.rollouts.is_sequence_level(model, sample, cfg.ul_seq_rate):
            lists = tuple(self.never), tuple(self.always)
            detours = Detours(cfg.ul_ngram, cfg.ul_detour_prob, cfg.ul_count_prefix, *lists)
            search = detours if self._rule.takes_detours else GREEDY
            rollout = self.rollouts.roll_out(model, sample, cfg.ul_prefixes_per_row, search)
        if rollout is None:
            loss, size, log = super().objective(model, sample)
            return loss, size, log | _NO_SEQUENCE_LOG
        loss, size, log = self._sequence_loss(model, rollout)
        if not (cfg.ul_joint and sample["ntokens"]):
            return loss, size, _NO_TOKEN_LOG | log
        token_loss, token_size, token_log = super().objective(model, sample)
        return loss + token_loss, size + token_size, token_log | log

    def _sequence_loss(self, model: BaseFairseqModel, rollout: Rollout) -> Result:
        tokens = rollout.tokens
        real = Selection(tokens != self.padding_idx)
        unwanted, repeats = self._unwanted(rollout)
        unwanted = unwanted.masked_fill(~real.mask, NO_TOKEN)
        divergence_from = self._ref_model and self._ref_model.along(model, rollout, real)

        def finish(features: Tensor) -> tuple[Tensor, Tensor]:
            features = features[:, -tokens.size(1) :]
            penalty = self._penalty(model, features, rollout, unwanted, repeats)
            if not divergence_from:
                return penalty, torch.zeros_like(penalty)
            # The starting model is the one that repeats, so it has no say on the repeats.
            return penalty, divergence_from(features, unwanted)

        with without_dropout(model):  # The penalty is on choices that were made without it.
            penalty, divergence = with_features(model, rollout.inputs, finish)
        # A plain number, as in a token-level update, which another rank may be making.
        size = int(real.mask.sum()) if rollout.may_end else tokens.numel()
        log = {
            "seq_loss": penalty.detach(),
            "kl_loss": divergence.detach(),
            "seq_tokens": size,
            "kl_tokens": size if self._ref_model else 0,
            **self.repetition_log(rollout),
        }
        loss = self.cfg.ul_seq_weight * penalty + self.cfg.ul_kl_weight * divergence
        return loss, len(tokens) if self.cfg.sentence_avg else size, log

    def _unwanted(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """[rollouts, time] tokens, with `NO_TOKEN` elsewhere; and the marks of the rule alone."""
        noted = rollout.generated.unwanted
        continuations = Continuations(
            tokens=self._without_padding(rollout.tokens),
            prefixes=self._without_padding(rollout.prefixes),
            dictionary=self.task.target_dictionary,
            cfg=self.cfg,
            tokenizer=self.rollouts.tokenizer,
            noted=noted,
        )
        repeats = self._rule.mark(continuations)
        # After a detour, the token to penalise is not the one that was written.
        choices = rollout.tokens if noted is None else noted
        marked = (repeats & ~among(choices, self.never)) | among(choices, self.always)
        return choices.masked_fill(~marked, NO_TOKEN), repeats

    def _penalty(
        self,
        model: BaseFairseqModel,
        features: Tensor,
        rollout: Rollout,
        unwanted: Tensor,
        repeats: Tensor,
    ) -> Tensor:
        """Of [rollouts, time, width] features, and the results of `_unwanted`."""
        marks = unwanted != NO_TOKEN
        always = among(unwanted, self.always)
        if self.cfg.ul_onsets_only:
            marks = onsets(marks & ~always) | always
        penalized = Selection(marks)
        rows = penalized.rows(features)
        if not (self.cfg.ul_pairwise or self._rule.finds_loops):
            candidates = penalized.rows(unwanted, NO_TOKEN)[:, None]
            return self.loss(model, rows, None, candidates, 1.0).loss
        noted = rollout.generated.others
        others = None if noted is None else penalized.rows(noted)
        found = leads(autoregressive(model).logits(rows), penalized.rows(unwanted), others)
        found = penalized.restore(found, torch.inf)
        if not self._rule.finds_loops or self.cfg.ul_onsets_only:
            return pairwise_penalty(found, marks, 1)
        window = min(self.cfg.ul_loop_window, self.cfg.ul_ngram)
        weakest = pairwise_penalty(found.masked_fill(always, torch.inf), repeats, window)
        return weakest + pairwise_penalty(found, always, 1)

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        logs = logging_outputs
        log_mean("seq_loss", total(logs, "seq_loss"), total(logs, "seq_tokens"))
        log_mean("kl_loss", total(logs, "kl_loss"), total(logs, "kl_tokens"))
