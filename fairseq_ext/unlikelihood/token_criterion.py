"""`unlikelihood_token`: cross-entropy, plus a penalty on the tokens that came before."""

from dataclasses import dataclass
from typing import Any, ClassVar, Optional, cast

from fairseq import utils
from fairseq.criterions import register_criterion
from fairseq.data import Dictionary
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_ext.data.dictionaries import check_shared_dictionaries
from fairseq_ext.errors import InputError
from fairseq_ext.ops import (
    NO_TOKEN,
    ContextCandidates,
    LossTerms,
    linear_unlikelihood_loss,
    unlikelihood_loss,
)
from fairseq_ext.ops.candidates import repeated_ngrams
from fairseq_ext.ops.selection import Selection, count
from fairseq_ext.ops.unlikelihood import Candidates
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
from fairseq_ext.unlikelihood.output_layer import logits, plain_weight, with_features
from fairseq_ext.unlikelihood.rollout import Rollout, is_translation, roll_out
from fairseq_ext.unlikelihood.search import GREEDY, Rule

_PREFIX_LENGTH = 50


@dataclass
class TokenConfig(BaseConfig):
    ul_alpha: float = flag(1.0, "weight of the token-level penalty; 0 gives cross-entropy")
    ul_window: Optional[int] = flag(None, "penalise only this many previous tokens")
    ul_never_penalize: str = flag("", "tokens that are never penalised, separated by spaces")
    ul_always_penalize: str = flag("", "tokens that are penalised even unseen, separated by spaces")
    ul_prefix_length: Optional[int] = flag(
        None,
        f"tokens given: {_PREFIX_LENGTH}, or for translation 1, which is the start token alone",
    )
    ul_continuation_length: Optional[int] = flag(
        None, "tokens decoded after each prefix: 100, or for chat at most 200"
    )
    ul_valid_prefixes: int = flag(
        0, "log the seq-rep-4 of this many validation rows' continuations"
    )


@register_criterion("unlikelihood_token", dataclass=TokenConfig)
class TokenCriterion(BaseCriterion):
    cfg: TokenConfig
    defaults: ClassVar[dict[str, Any]] = {"ul_continuation_length": 100}
    """Of the flags whose default depends on the task."""

    def __init__(self, cfg: TokenConfig, task: FairseqTask) -> None:
        super().__init__(cfg, task)
        for name, value in self.defaults.items():
            if getattr(cfg, name, value) is None:
                setattr(cfg, name, value)
        for name in ("ul_alpha", "ul_window", "ul_valid_prefixes"):
            check_range(cfg, name, 0)
        for name in ("ul_prefix_length", "ul_continuation_length"):
            check_range(cfg, name, 1)
        if data := getattr(getattr(task, "cfg", None) or getattr(task, "args", None), "data", None):
            check_shared_dictionaries(data)
        self.never = _token_ids(task.target_dictionary, cfg.ul_never_penalize)
        self.always = _token_ids(task.target_dictionary, cfg.ul_always_penalize)
        if both := sorted({*self.never} & {*self.always}):
            raise InputError(
                f"'{task.target_dictionary[both[0]]}' is in both --ul-never-penalize and "
                "--ul-always-penalize; take it out of one"
            )

    def compute(self, model: BaseFairseqModel, sample: Sample) -> Result:
        if hasattr(model, "fertility_predictor"):
            raise InputError("a nat_fertility model trains with --criterion nat_fertility_loss")
        targets = sample["target"]
        terms = self.token_loss(model, sample, self.cfg.ul_alpha)
        log = {
            "nll_loss": terms.nll,
            "nll_tokens": sample["ntokens"],
            "ul_loss": terms.penalty,
            "ul_tokens": sample["ntokens"] if self.cfg.ul_alpha else 0,
            **self.repetition_log(None if model.training else self._probe(model, sample)),
        }
        return terms.loss, len(targets) if self.cfg.sentence_avg else sample["ntokens"], log

    def token_loss(self, model: BaseFairseqModel, sample: Sample, alpha: float) -> LossTerms:
        """Of the sample's [batch, time] targets. An `alpha` of 0 gives the likelihood alone."""
        targets = sample["target"]
        real = Selection(targets != self.padding_idx)
        candidates = None
        if alpha:
            candidates = ContextCandidates(
                targets,
                self.padding_idx,
                window=self.cfg.ul_window,
                never=self.never,
                always=self.always,
            ).select(real)
        wanted = real.rows(targets, NO_TOKEN)
        return with_features(
            model,
            sample["net_input"],
            lambda x: self.loss(model, real.rows(x), wanted, candidates, alpha),
        )

    def loss(
        self,
        model: BaseFairseqModel,
        features: Tensor,
        targets: Tensor | None,
        candidates: Candidates | None,
        alpha: float,
    ) -> LossTerms:
        """Of [rows, width] features, [rows] targets and [rows, any] candidates."""
        settings: dict[str, Any] = {"alpha": alpha, "label_smoothing": self.cfg.label_smoothing}
        weight = plain_weight(model.decoder)
        if weight is None:
            return unlikelihood_loss(
                logits(model.decoder, features), targets, candidates, **settings
            )
        return linear_unlikelihood_loss(features, weight, targets, candidates, **settings)

    def roll_out(
        self, model: BaseFairseqModel, sample: Sample, per_row: int | None, rule: Rule = GREEDY
    ) -> Rollout | None:
        inputs, length = sample["net_input"], cast(int, self.cfg.ul_continuation_length)
        return roll_out(model, inputs, self.prefix_length(inputs), length, per_row, rule)

    def prefix_length(self, net_input: Sample) -> int:
        return self.cfg.ul_prefix_length or (1 if is_translation(net_input) else _PREFIX_LENGTH)

    def repetition_log(self, rollout: Rollout | None) -> Log:
        """The sum of `seq_rep` over the continuations that have a 4-gram, and their number."""
        if rollout is None:
            return {"seq_rep_4": 0.0, "continuations": 0}
        whole = rollout.tokens[:, 3:] != self.padding_idx  # [rollouts, 4-grams]
        repeats = (repeated_ngrams(rollout.tokens, 4) & whole).sum(dim=1)
        shares = repeats.double() / whole.sum(dim=1).clamp(min=1)
        return {"seq_rep_4": shares.sum(), "continuations": count(whole.any(dim=1))}

    def _probe(self, model: BaseFairseqModel, sample: Sample) -> Rollout | None:
        """Continue the split's first rows, which are the same whatever the batches and ranks."""
        if not self.cfg.ul_valid_prefixes:
            return None
        rows = sample["id"] < self.cfg.ul_valid_prefixes
        if not rows.any():
            return None
        inputs = {key: sample[key] for key in ("id", "net_input", "prompts") if key in sample}
        return self.roll_out(model, utils.apply_to_sample(lambda x: x[rows], inputs), 1)

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        logs = logging_outputs
        log_mean("ul_loss", total(logs, "ul_loss"), total(logs, "ul_tokens"))
        log_mean("seq_rep_4", total(logs, "seq_rep_4"), total(logs, "continuations"), unit=1)


def _token_ids(dictionary: Dictionary, tokens: str) -> list[int]:
    for token in tokens.split():
        if token not in dictionary:
            raise InputError(
                f"'{token}' is not in the dictionary; list tokens as dict.txt spells them, "
                "separated by spaces"
            )
    return [dictionary.index(token) for token in tokens.split()]
