"""`unlikelihood_token`: cross-entropy, plus a penalty on the tokens that came before."""

from argparse import ArgumentParser
from dataclasses import dataclass
from typing import Any, ClassVar, Optional, cast

from fairseq import utils
from fairseq.criterions import register_criterion
from fairseq.data import Dictionary
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_ext.data.dictionaries import check_shared_dictionaries
from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag
from fairseq_ext.generate.rules import GREEDY
from fairseq_ext.models.training import autoregressive, with_features
from fairseq_ext.ops import (
    NO_TOKEN,
    ContextCandidates,
    LossTerms,
    linear_unlikelihood_loss,
    unlikelihood_loss,
)
from fairseq_ext.ops.candidates import candidate_sets, repeated_ngrams
from fairseq_ext.ops.selection import Selection, count
from fairseq_ext.ops.unlikelihood import Candidates
from fairseq_ext.training.criterion import (
    BaseConfig,
    BaseCriterion,
    Log,
    Result,
    Sample,
    check_range,
    fill_defaults,
    log_mean,
    total,
)
from fairseq_ext.unlikelihood.rollout import PREFIX_LENGTH, Prefixes, Rollout, RolloutSource


@dataclass
class TokenConfig(BaseConfig):
    ul_alpha: float = flag(1.0, "weight of the token-level penalty; 0 gives cross-entropy")
    ul_window: Optional[int] = flag(None, "penalise only this many previous tokens")
    ul_never_penalize: str = flag("", "tokens that are never penalised, separated by spaces")
    ul_always_penalize: str = flag("", "tokens that are penalised even unseen, separated by spaces")
    ul_prefix_length: Optional[int] = flag(
        None,
        f"tokens given: {PREFIX_LENGTH}, or for translation 1, which is the start token alone",
    )
    ul_continuation_length: Optional[int] = flag(
        None, "tokens decoded after each prefix: 100, or for chat at most 400"
    )
    ul_valid_prefixes: int = flag(
        0, "log the seq-rep-4 of this many validation rows' continuations"
    )


@register_criterion("unlikelihood_token", dataclass=TokenConfig)
class TokenCriterion(BaseCriterion):
    """A subclass may override `candidates`, `objective`, and fairseq's `reduce_metrics`."""

    Config: ClassVar[type[TokenConfig]] = TokenConfig
    """The dataclass of its flags, which a subclass extends to add its own."""
    cfg: TokenConfig

    def __init__(self, cfg: TokenConfig, task: FairseqTask) -> None:
        super().__init__(cfg, task)
        fill_defaults(cfg, ul_continuation_length=100)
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
        self.rollouts: RolloutSource
        if hasattr(task, "rollout_source"):
            self.rollouts = task.rollout_source
        else:
            lengths = cfg.ul_prefix_length, cast(int, cfg.ul_continuation_length)
            self.rollouts = Prefixes(task, *lengths, getattr(cfg, "train_subset", None))
        if {*self.rollouts.ends} & {*self.always}:
            raise InputError("the end of a turn cannot be in --ul-always-penalize")
        self.never += self.rollouts.ends

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        """Give a subclass our flags even if it was registered without a dataclass."""
        config = getattr(cls, "__dataclass", None) or cls.Config
        gen_parser_from_dataclass(parser, config())

    def compute(self, model: BaseFairseqModel, sample: Sample) -> Result:
        loss, size, log = self.objective(model, sample)
        if rehearsals := self.rollouts.rehearsals(model, sample):
            log["ntokens"] = log["nll_tokens"] + log.get("seq_tokens", 0)  # Prompts have none.
        for name, rows in rehearsals.items():
            log |= {f"{name}_loss": 0.0, f"{name}_tokens": 0}
            if rows:
                added = self.token_loss(model, rows, 0.0).loss
                tokens = rows["ntokens"]
                loss = loss + added
                size = size + (0 if self.cfg.sentence_avg else tokens)
                log |= {f"{name}_loss": added.detach(), f"{name}_tokens": tokens}
                log["ntokens"] += tokens
        return loss, size, log

    def objective(self, model: BaseFairseqModel, sample: Sample) -> Result:
        """Return the batch's summed loss, the size that divides it, and a log of sums."""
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

    def candidates(self, targets: Tensor) -> Candidates:
        """List the tokens to penalise at each position of true text: its earlier targets.

        Args:
            targets: [batch, time], with `NO_TOKEN` for padding.

        Returns:
            [batch, time, any] token ids, with `NO_TOKEN` in the unused places; or their lazy form.
        """
        return ContextCandidates(
            targets, window=self.cfg.ul_window, never=self.never, always=self.always
        )

    def _candidate_rows(self, targets: Tensor, real: Selection) -> Candidates:
        """Give the loss the candidates of the real positions of [batch, time] targets."""
        targets = self._without_padding(targets)
        listed = self.candidates(targets)
        if isinstance(listed, ContextCandidates):
            return listed.select(real)
        if listed.dim() != 3 or listed.shape[:2] != targets.shape or listed.is_floating_point():
            raise InputError(
                f"candidates() must return token ids of shape [batch, time, any] for targets "
                f"{list(targets.shape)}, and returned {listed.dtype} of shape {list(listed.shape)}"
            )
        never = [self.padding_idx, *self.never]
        sets = candidate_sets(listed, targets, never=never, always=self.always)
        return real.rows(sets, NO_TOKEN)

    def _without_padding(self, tokens: Tensor) -> Tensor:
        return tokens.masked_fill(tokens == self.padding_idx, NO_TOKEN)

    def token_loss(self, model: BaseFairseqModel, sample: Sample, alpha: float) -> LossTerms:
        """Of the sample's [batch, time] targets. An `alpha` of 0 gives the likelihood alone."""
        targets = sample["target"]
        real = Selection(targets != self.padding_idx)
        candidates = self._candidate_rows(targets, real) if alpha else None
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
        wrapped = autoregressive(model)
        if (weight := wrapped.plain_weight()) is None:
            return unlikelihood_loss(wrapped.logits(features), targets, candidates, **settings)
        return linear_unlikelihood_loss(features, weight, targets, candidates, **settings)

    def repetition_log(self, rollout: Rollout | None) -> Log:
        """The sum of `seq_rep` over the continuations that have a 4-gram, and their number."""
        own = self.rollouts.log(rollout)
        if rollout is None:
            return own | {"seq_rep_4": 0.0, "continuations": 0}
        whole = rollout.tokens[:, 3:] != self.padding_idx  # [rollouts, 4-grams]
        repeats = (repeated_ngrams(rollout.tokens, 4) & whole).sum(dim=1)
        shares = repeats.double() / whole.sum(dim=1).clamp(min=1)
        return own | {"seq_rep_4": shares.sum(), "continuations": count(whole.any(dim=1))}

    def _probe(self, model: BaseFairseqModel, sample: Sample) -> Rollout | None:
        """Continue the split's first rows, which are the same whatever the batches and ranks."""
        if not self.cfg.ul_valid_prefixes:
            return None
        rows = sample["id"] < self.cfg.ul_valid_prefixes
        if not rows.any():
            return None
        inputs = {key: sample[key] for key in ("id", "net_input", "prompts") if key in sample}
        first = utils.apply_to_sample(lambda x: x[rows], inputs)
        return self.rollouts.roll_out(model, first, 1, GREEDY)

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        logs = logging_outputs
        for name in ("ul", "quote", "frame"):
            log_mean(f"{name}_loss", total(logs, f"{name}_loss"), total(logs, f"{name}_tokens"))
        log_mean("seq_rep_4", total(logs, "seq_rep_4"), total(logs, "continuations"), unit=1)
        for name in ("loop", "end"):
            log_mean(name, total(logs, f"answer_{name}s"), total(logs, "answers"), unit=1)


def _token_ids(dictionary: Dictionary, tokens: str) -> list[int]:
    for token in tokens.split():
        if token not in dictionary:
            raise InputError(
                f"'{token}' is not in the dictionary; list tokens as dict.txt spells them, "
                "separated by spaces"
            )
    return [dictionary.index(token) for token in tokens.split()]
