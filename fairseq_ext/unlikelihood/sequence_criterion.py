"""`unlikelihood_seq`: a penalty on the repeats in the model's own continuations."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Optional

import torch
from fairseq.criterions import register_criterion
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import II
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag
from fairseq_ext.generate.rules import GREEDY, Rule
from fairseq_ext.models.training import as_autoregressive, run_to_features
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.loops import RULE_NGRAM
from fairseq_ext.ops.pairwise import linear_token_leads, pairwise_penalty, token_leads
from fairseq_ext.ops.repetition import onsets, without_starts
from fairseq_ext.ops.selection import Selection, among
from fairseq_ext.training.criterion import (
    Log,
    Result,
    Sample,
    check_range,
    fill_defaults,
    log_ratio,
)
from fairseq_ext.training.modes import without_dropout
from fairseq_ext.unlikelihood.reference_model import ReferenceModel
from fairseq_ext.unlikelihood.rollout import Rollout
from fairseq_ext.unlikelihood.rules import NGRAM, Continuations, Detours, find_rule
from fairseq_ext.unlikelihood.token_criterion import TokenConfig, TokenCriterion

# Every batch logs every key, or ranks could not add their logs up.
_NO_TOKEN_LOG = {"nll_loss": 0.0, "nll_tokens": 0, "ul_loss": 0.0, "ul_tokens": 0}
_NO_SEQUENCE_LOG = {"seq_loss": 0.0, "kl_loss": 0.0, "seq_tokens": 0, "kl_tokens": 0}
_NO_TRUE_KL_LOG = {"true_kl_loss": 0.0, "true_kl_tokens": 0}
_LEAST_KL_SHARE = 0.01


class _Marks(NamedTuple):
    """What is wrong in a rollout. Both are [rollouts, time]."""

    unwanted: Tensor
    """The tokens to penalise, with `NO_TOKEN` elsewhere."""
    by_rule: Tensor
    """The marks of the candidate rule alone, before the token lists apply."""


class _Divergence(NamedTuple):
    total: Tensor
    """Its sum over so many `tokens`."""
    tokens: int


def _rows_to_score(marks: _Marks, lengths: list[int], most_unmarked: int) -> list[int]:
    """List the rollouts that have a token to penalise, and the shortest few of the others."""
    is_marked = (marks.unwanted != NO_TOKEN).any(dim=1).tolist()
    marked = [row for row, flagged in enumerate(is_marked) if flagged]
    unmarked = [row for row, flagged in enumerate(is_marked) if not flagged]
    unmarked.sort(key=lambda row: lengths[row])
    return marked + unmarked[:most_unmarked]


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
    ul_count_prefix: bool = flag(default=False, text="the prefix's n-grams count as seen")
    ul_onsets_only: bool = flag(default=False, text="penalise only where a repeat begins")
    ul_detour_prob: float = flag(0.5, "for completion: the chance that decoding avoids the repeat")
    ul_pairwise: bool = flag(
        default=False, text="weigh a repeat against the best other token alone, as loop always does"
    )
    ul_loop_window: int = flag(2, "for loop: penalise the weakest of each so many marked tokens")
    ul_spared_start: int = flag(0, "for loop: spare so many first tokens of each marked stretch")
    ul_seq_weight: Optional[float] = flag(
        None, "weight of the sequence-level penalty: 1, or for chat 2"
    )
    ul_joint: bool = flag(
        default=False, text="sequence-level updates take the token-level loss too"
    )
    ul_prefixes_per_row: Optional[int] = flag(None, "default: one for each prefix + continuation")
    ul_kl_weight: Optional[float] = flag(
        None, "weight of the KL divergence from the starting model: 0, or for chat 1"
    )
    ul_kl_share: float = flag(1.0, "take the KL term on this share of the positions, at random")
    ul_true_kl_weight: float = flag(
        0.0, "weight of that divergence along the batch's true text, such as the given answers"
    )
    ul_true_rows: Optional[int] = flag(None, "estimate it from so many of a batch's rows")
    ul_unmarked_rows: Optional[int] = flag(
        None, "of a batch's continuations that have nothing to penalise, score the N shortest"
    )
    ul_kl_model: Optional[str] = flag(None, "the starting model (default: --finetune-from-model)")
    finetune_from_model: Optional[str] = II("checkpoint.finetune_from_model")
    train_subset: str = II("dataset.train_subset")


@register_criterion("unlikelihood_seq", dataclass=SequenceConfig)
class SequenceCriterion(TokenCriterion):
    """A penalty on the model's own text in some updates, and the token-level loss in the others.

    It has the public methods of `TokenCriterion`.
    """

    Config = SequenceConfig
    cfg: Any  # A `SequenceConfig`, with its defaults filled in.

    def __init__(self, cfg: SequenceConfig, task: FairseqTask) -> None:
        super().__init__(cfg, task)
        fill_defaults(
            cfg, ul_seq_rate=0.5, ul_candidates="repeat", ul_seq_weight=1.0, ul_kl_weight=0.0
        )
        self._rule = find_rule(str(cfg.ul_candidates))
        fill_defaults(cfg, ul_ngram=self._rule.ngram or NGRAM)
        self._check_flags()
        self._reference = None
        if cfg.ul_kl_weight or cfg.ul_true_kl_weight:
            start = self.rollouts.load_reference(cfg.ul_kl_model, cfg.finetune_from_model)
            self._reference = ReferenceModel(start)

    def _check_flags(self) -> None:
        cfg = self.cfg
        for name in ("ul_seq_rate", "ul_penalize_prob", "ul_detour_prob"):
            check_range(cfg, name, 0, 1)
        for name in ("ul_ngram", "ul_loop_window"):
            check_range(cfg, name, 1)
        for name in ("ul_prefixes_per_row", "ul_unmarked_rows", "ul_true_rows"):
            check_range(cfg, name, 1)
        for name in ("ul_seq_weight", "ul_kl_weight", "ul_true_kl_weight", "ul_spared_start"):
            check_range(cfg, name, 0)
        check_range(cfg, "ul_kl_share", _LEAST_KL_SHARE, 1)
        if self._rule.ngram and not cfg.ul_count_prefix:
            check_range(cfg, "ul_continuation_length", cfg.ul_ngram + 1)
        if cfg.ul_count_prefix and self._rule.finds_loops:
            raise InputError(
                "--ul-candidates loop allows quotations, so takes no --ul-count-prefix"
            )

    def objective(self, model: BaseFairseqModel, sample: Sample) -> Result:
        cfg = self.cfg
        rollout = None
        if self.rollouts.is_sequence_level(model, sample, cfg.ul_seq_rate):
            rollout = self.rollouts.roll_out(model, sample, cfg.ul_prefixes_per_row, self._search())
        if rollout is None:
            loss, size, log = super().objective(model, sample)
            return loss, size, log | _NO_SEQUENCE_LOG | _NO_TRUE_KL_LOG
        loss, size, log = self._sequence_loss(model, rollout)
        log |= _NO_TRUE_KL_LOG
        if cfg.ul_true_kl_weight and sample["ntokens"]:
            divergence = self._true_text_divergence(model, sample)
            loss = loss + cfg.ul_true_kl_weight * divergence.total
            log |= {"true_kl_loss": divergence.total.detach(), "true_kl_tokens": divergence.tokens}
        if not (cfg.ul_joint and sample["ntokens"]):
            return loss, size, _NO_TOKEN_LOG | log
        token_loss, token_size, token_log = super().objective(model, sample)
        return loss + token_loss, size + token_size, token_log | log

    def _search(self) -> Rule:
        """Return the rule by which continuations are decoded."""
        if not self._rule.takes_detours:
            return GREEDY
        return Detours(
            n=self.cfg.ul_ngram,
            probability=self.cfg.ul_detour_prob,
            count_prefix=self.cfg.ul_count_prefix,
            never=tuple(self.never),
            always=tuple(self.always),
        )

    def _sequence_loss(self, model: BaseFairseqModel, rollout: Rollout) -> Result:
        """Score a rollout in one pass: the penalty on its repeats, and the KL term."""
        rollout_log = self._rollout_log(rollout)
        marks = self._mark(rollout)
        if self.cfg.ul_unmarked_rows:
            rows = _rows_to_score(marks, self._lengths(rollout), self.cfg.ul_unmarked_rows)
            rollout = rollout.select(rows)
            marks = _Marks(marks.unwanted[rows], marks.by_rule[rows])
        tokens = rollout.tokens
        real = Selection(tokens != self.padding_idx)
        divergence_of = None
        if self._reference is not None and self.cfg.ul_kl_weight:
            divergence_of = self._reference.divergence_along(
                model, rollout, real, self.cfg.ul_kl_share
            )

        def finish(features: Tensor) -> tuple[Tensor, Tensor]:
            features = features[:, -tokens.size(1) :]
            penalty = self._penalty(model, features, rollout, marks)
            if divergence_of is None:
                return penalty, torch.zeros_like(penalty)
            # The starting model is the one that repeats, so it has no say on the repeats.
            return penalty, divergence_of(features, marks.unwanted)

        with without_dropout(model):  # The penalty is on choices that were made without it.
            penalty, divergence = run_to_features(model, rollout.inputs, finish)
        # A plain number, as in a token-level update, which another rank may be making.
        token_count = int(real.mask.sum()) if rollout.may_end else tokens.numel()
        log = {
            "seq_loss": penalty.detach(),
            "kl_loss": divergence.detach(),
            "seq_tokens": token_count,
            "kl_tokens": 0 if divergence_of is None else token_count,
            **rollout_log,
        }
        loss = self.cfg.ul_seq_weight * penalty + self.cfg.ul_kl_weight * divergence
        size = len(tokens) if self.cfg.sentence_avg else token_count
        return loss, size, log

    def _true_text_divergence(self, model: BaseFairseqModel, sample: Sample) -> _Divergence:
        """Estimate the divergence from the starting model along the batch's true text.

        The model's own text is unlike what people write, so holding it there leaves the rest free.
        """
        assert self._reference is not None
        whole = self.rollouts.true_text(sample)
        lengths = self._lengths(whole)
        filled_rows = [row for row, length in enumerate(lengths) if length]
        places = torch.randperm(len(filled_rows))[: self.cfg.ul_true_rows].tolist()
        text = whole.select([filled_rows[place] for place in places])

        real = Selection(text.tokens != self.padding_idx)
        divergence_of = self._reference.divergence_along(model, text, real)
        left_out = torch.full_like(text.tokens, NO_TOKEN)
        if self._rule.finds_loops:  # A log's answers may be the starting model's own.
            left_out = self._mark(text).unwanted
        with without_dropout(model):
            total = run_to_features(
                model, text.inputs, lambda features: divergence_of(features, left_out)
            )
        return _Divergence(total * len(filled_rows) / len(places), sum(lengths))

    def _lengths(self, rollout: Rollout) -> list[int]:
        return (rollout.tokens != self.padding_idx).sum(dim=1).tolist()

    def _mark(self, rollout: Rollout) -> _Marks:
        """Apply the candidate rule and the token lists to a rollout."""
        noted = rollout.generated.unwanted
        continuations = Continuations(
            tokens=self._without_padding(rollout.tokens),
            prefixes=self._without_padding(rollout.prefixes),
            dictionary=self.task.target_dictionary,
            cfg=self.cfg,
            tokenizer=self.rollouts.tokenizer,
            noted=noted,
        )
        by_rule = self._rule.mark(continuations)
        if self._rule.finds_loops:
            by_rule = without_starts(by_rule, self.cfg.ul_spared_start)
        # After a detour, the token to penalise is not the one that was written.
        choices = rollout.tokens if noted is None else noted
        is_unwanted = by_rule & ~among(choices, self.never)
        is_unwanted |= among(choices, self.always)
        is_unwanted &= rollout.tokens != self.padding_idx
        return _Marks(choices.masked_fill(~is_unwanted, NO_TOKEN), by_rule)

    def _penalty(
        self, model: BaseFairseqModel, features: Tensor, rollout: Rollout, marks: _Marks
    ) -> Tensor:
        """Sum the penalty on a rollout's unwanted tokens, from [rollouts, time, width] features."""
        is_penalized = marks.unwanted != NO_TOKEN
        is_listed = among(marks.unwanted, self.always)
        if self.cfg.ul_onsets_only:
            is_penalized = onsets(is_penalized & ~is_listed) | is_listed
        penalized = Selection(is_penalized)
        feature_rows = penalized.rows(features)
        if not (self.cfg.ul_pairwise or self._rule.finds_loops):
            candidates = penalized.rows(marks.unwanted, NO_TOKEN)[:, None]
            terms = self._output_loss(
                model, feature_rows, targets=None, candidates=candidates, alpha=1.0
            )
            return terms.loss

        alternatives = rollout.generated.alternatives
        rivals = None if alternatives is None else penalized.rows(alternatives)
        unwanted = penalized.rows(marks.unwanted)
        wrapped = as_autoregressive(model)
        weight = wrapped.plain_weight()
        if weight is None:
            lead_rows = token_leads(wrapped.logits(feature_rows), unwanted, rivals)
        else:
            lead_rows = linear_token_leads(feature_rows, weight, unwanted, rivals)
        leads = penalized.restore(lead_rows, torch.inf)  # [rollouts, time]
        if not self._rule.finds_loops or self.cfg.ul_onsets_only:
            return pairwise_penalty(leads, is_penalized, window=1)

        # Of a loop only the weakest tokens count, but one of --ul-always-penalize always does.
        window = min(self.cfg.ul_loop_window, self.cfg.ul_ngram)
        loop_leads = leads.masked_fill(is_listed, torch.inf)
        loop_penalty = pairwise_penalty(loop_leads, marks.by_rule, window)
        return loop_penalty + pairwise_penalty(leads, is_listed, window=1)

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        log_ratio("seq_loss", logging_outputs, "seq_loss", per="seq_tokens")
        log_ratio("kl_loss", logging_outputs, "kl_loss", per="kl_tokens")
        log_ratio("true_kl_loss", logging_outputs, "true_kl_loss", per="true_kl_tokens")
