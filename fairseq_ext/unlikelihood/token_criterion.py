"""`unlikelihood_token`: cross-entropy, plus a penalty on the tokens that came before."""

from argparse import ArgumentParser
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Optional, cast

from fairseq import utils
from fairseq.criterions import register_criterion
from fairseq.data import Dictionary
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_ext.data.vocabularies import check_shared_dictionaries
from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag
from fairseq_ext.generate.rules import GREEDY
from fairseq_ext.models.training import as_autoregressive, run_to_features
from fairseq_ext.ops import (
    NO_TOKEN,
    ContextCandidates,
    LossTerms,
    linear_unlikelihood_loss,
    unlikelihood_loss,
)
from fairseq_ext.ops.candidates import candidate_sets
from fairseq_ext.ops.repetition import repeated_ngrams
from fairseq_ext.ops.selection import Selection, count_true
from fairseq_ext.ops.unlikelihood import Candidates
from fairseq_ext.training.criterion import (
    BaseConfig,
    BaseCriterion,
    Log,
    Result,
    Sample,
    add_missing_flags,
    check_range,
    fill_defaults,
    log_ratio,
)
from fairseq_ext.unlikelihood.rollout import PREFIX_LENGTH, Prefixes, Rollout, RolloutSource

_CONTINUATION_LENGTH = 100
_LOGGED_NGRAM = 4  # The n of `seq_rep_4`.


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
    """Cross-entropy, plus a penalty on the candidates of each position.

    A subclass may override `candidates`, `objective`, and fairseq's `reduce_metrics`.
    """

    Config: ClassVar[type[TokenConfig]] = TokenConfig
    """The dataclass of its flags, which a subclass extends to add its own."""
    cfg: TokenConfig

    def __init__(self, cfg: TokenConfig, task: FairseqTask) -> None:
        super().__init__(cfg, task)
        add_missing_flags(cfg, self.Config)
        fill_defaults(cfg, ul_continuation_length=_CONTINUATION_LENGTH)
        for name in ("ul_alpha", "ul_window", "ul_valid_prefixes"):
            check_range(cfg, name, 0)
        for name in ("ul_prefix_length", "ul_continuation_length"):
            check_range(cfg, name, 1)
        _check_dictionaries(task)

        dictionary = task.target_dictionary
        self.never = _parse_token_list(dictionary, cfg.ul_never_penalize)
        self.always = _parse_token_list(dictionary, cfg.ul_always_penalize)
        in_both = set(self.never) & set(self.always)
        if in_both:
            raise InputError(
                f"'{dictionary[min(in_both)]}' is in both --ul-never-penalize and "
                "--ul-always-penalize; take it out of one"
            )

        self.rollouts = _rollout_source(cfg, task)
        if set(self.rollouts.ends) & set(self.always):
            raise InputError("the end of a turn cannot be in --ul-always-penalize")
        self.never += self.rollouts.ends

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        """Give a subclass our flags even if it was registered without a dataclass."""
        config = getattr(cls, "__dataclass", None) or cls.Config
        gen_parser_from_dataclass(parser, config())

    def compute(self, model: BaseFairseqModel, sample: Sample) -> Result:
        loss, size, log = self.objective(model, sample)
        rehearsed = self.rollouts.rehearse(model, sample, partial(self._likelihood, model))
        if rehearsed is None:
            return loss, size, log
        for rehearsal_loss in rehearsed.losses:
            loss = loss + rehearsal_loss
        if not self.cfg.sentence_avg:
            size = size + rehearsed.tokens
        # Such a batch's own count is no measure of the work: bare prompts have no tokens.
        scored_tokens = log["nll_tokens"] + log.get("seq_tokens", 0) + rehearsed.tokens
        return loss, size, log | rehearsed.log | {"ntokens": scored_tokens}

    def _likelihood(self, model: BaseFairseqModel, sample: Sample) -> Tensor:
        return self._token_loss(model, sample, alpha=0.0).loss

    def objective(self, model: BaseFairseqModel, sample: Sample) -> Result:
        """Return the batch's summed loss, the size that divides it, and a log of sums."""
        if hasattr(model, "fertility_predictor"):
            raise InputError("a nat_fertility model trains with --criterion nat_fertility_loss")
        terms = self._token_loss(model, sample, self.cfg.ul_alpha)
        rollout = None if model.training else self._continue_first_rows(model, sample)
        tokens = sample["ntokens"]
        log = {
            "nll_loss": terms.nll,
            "nll_tokens": tokens,
            "ul_loss": terms.penalty,
            "ul_tokens": tokens if self.cfg.ul_alpha else 0,
            **self._rollout_log(rollout),
        }
        size = len(sample["target"]) if self.cfg.sentence_avg else tokens
        return terms.loss, size, log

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

    def _token_loss(self, model: BaseFairseqModel, sample: Sample, alpha: float) -> LossTerms:
        """Return the loss of a batch's targets. An `alpha` of 0 gives the likelihood alone."""
        targets = sample["target"]
        real = Selection(targets != self.padding_idx)
        candidates = self._candidate_rows(targets, real) if alpha else None
        target_rows = real.rows(targets, NO_TOKEN)

        def finish(features: Tensor) -> LossTerms:
            return self._output_loss(model, real.rows(features), target_rows, candidates, alpha)

        return run_to_features(model, sample["net_input"], finish)

    def _output_loss(
        self,
        model: BaseFairseqModel,
        features: Tensor,
        targets: Tensor | None,
        candidates: Candidates | None,
        alpha: float,
    ) -> LossTerms:
        """Apply the output layer and the loss, fused if that layer is a plain product.

        `features` is [rows, width], `targets` [rows] and `candidates` [rows, any].
        """
        smoothing = self.cfg.label_smoothing
        wrapped = as_autoregressive(model)
        weight = wrapped.plain_weight()
        if weight is None:
            logits = wrapped.logits(features)
            return unlikelihood_loss(
                logits, targets, candidates, alpha=alpha, label_smoothing=smoothing
            )
        return linear_unlikelihood_loss(
            features, weight, targets, candidates, alpha=alpha, label_smoothing=smoothing
        )

    def _rollout_log(self, rollout: Rollout | None) -> Log:
        """Return the source's own log, and the sum of seq-rep-4 over the texts with a 4-gram."""
        source_log = self.rollouts.log(rollout)
        if rollout is None:
            return source_log | {"seq_rep_4": 0.0, "continuations": 0}
        last_tokens = rollout.tokens[:, _LOGGED_NGRAM - 1 :]  # [rollouts, n-grams]
        is_whole = last_tokens != self.padding_idx
        is_repeat = repeated_ngrams(rollout.tokens, _LOGGED_NGRAM) & is_whole
        shares = is_repeat.sum(dim=1).double() / is_whole.sum(dim=1).clamp(min=1)
        continuations = count_true(is_whole.any(dim=1))
        return source_log | {"seq_rep_4": shares.sum(), "continuations": continuations}

    def _continue_first_rows(self, model: BaseFairseqModel, sample: Sample) -> Rollout | None:
        """Continue the split's first rows, which are the same whatever the batches and ranks."""
        if not self.cfg.ul_valid_prefixes:
            return None
        is_first = sample["id"] < self.cfg.ul_valid_prefixes
        if not is_first.any():
            return None
        inputs = {key: sample[key] for key in ("id", "net_input", "prompts") if key in sample}
        first_rows = utils.apply_to_sample(lambda values: values[is_first], inputs)
        return self.rollouts.roll_out(model, first_rows, per_row=1, rule=GREEDY)

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        log_ratio("ul_loss", logging_outputs, "ul_loss", per="ul_tokens")
        log_ratio("seq_rep_4", logging_outputs, "seq_rep_4", per="continuations", unit=1)


def _check_dictionaries(task: FairseqTask) -> None:
    """Check the dictionaries of the task's data, if it names any."""
    settings = getattr(task, "cfg", None)
    if not settings:  # An older task has a namespace.
        settings = getattr(task, "args", None)
    data = getattr(settings, "data", None)
    if data:
        check_shared_dictionaries(data)


def _rollout_source(cfg: TokenConfig, task: FairseqTask) -> RolloutSource:
    """Return the task's own source of rollouts, or else one that continues prefixes."""
    if hasattr(task, "rollout_source"):
        return task.rollout_source
    return Prefixes(
        task,
        size=cfg.ul_prefix_length,
        length=cast(int, cfg.ul_continuation_length),
        split=getattr(cfg, "train_subset", None),
    )


def _parse_token_list(dictionary: Dictionary, text: str) -> list[int]:
    """Return the ids of tokens that are separated by spaces."""
    ids = []
    for token in text.split():
        if token not in dictionary:
            raise InputError(
                f"'{token}' is not in the dictionary; list tokens as dict.txt spells them, "
                "separated by spaces"
            )
        ids.append(dictionary.index(token))
    return ids
