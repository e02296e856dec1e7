"""The rules of `--ul-candidates`, which choose the penalised positions of a continuation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.generate.penalties import block_ngrams
from fairseq_ext.generate.rules import Choice, Generated, Progress
from fairseq_ext.ops import NO_TOKEN, loop_mask, repeat_mask
from fairseq_ext.ops.loops import RULE_NGRAM, Tokenizer
from fairseq_ext.ops.selection import token_ids

NGRAM = 4
"""The paper's n."""


@dataclass(frozen=True, kw_only=True)
class Continuations:
    """What a rule is given. The first four fields are public."""

    tokens: Tensor
    """[rows, time], what the model wrote; `NO_TOKEN` after the end of a text."""
    prefixes: Tensor
    """[rows, prefix length], what it was given; a shorter prompt has `NO_TOKEN` on its left."""
    dictionary: Dictionary
    cfg: Any
    """The criterion's flags, such as `cfg.ul_ngram`."""
    tokenizer: Tokenizer | None
    """A chat model's, which gives the tokens' text."""
    noted: Tensor | None
    """[rows, time], the repeats that a search with detours met; `NO_TOKEN` elsewhere."""


Marker = Callable[[Continuations], Tensor]


@dataclass(frozen=True, kw_only=True)
class CandidateRule:
    """A registered rule, and what the criterion must know of it."""

    name: str
    marker: Marker
    ngram: int | None
    """The default of --ul-ngram, if the rule looks for repeated n-grams."""
    takes_detours: bool
    """Whether decoding notes each choice that would repeat an n-gram, and may step around it."""
    finds_loops: bool
    """Whether it marks whole loops, of which only the weakest tokens are penalised."""

    def mark(self, continuations: Continuations) -> Tensor:
        """Return [rows, time] booleans, true at the positions to penalise."""
        marks = self.marker(continuations)
        shape = continuations.tokens.shape
        if not torch.is_tensor(marks):
            found = type(marks).__name__
        elif marks.dtype != torch.bool or marks.shape != shape:
            found = f"{marks.dtype} of shape {list(marks.shape)}"
        else:
            return marks.to(continuations.tokens.device)
        raise InputError(
            f"the candidate rule '{self.name}' must return booleans of the tokens' shape "
            f"{list(shape)}, and returned {found}"
        )


_RULES: dict[str, CandidateRule] = {}


def register_candidates(
    name: str, *, ngram: int | None = None, takes_detours: bool = False, finds_loops: bool = False
) -> Callable[[Marker], Marker]:
    """Register a function as the rule `--ul-candidates NAME`.

    The function takes `Continuations`, and returns [rows, time] booleans that are true at the
    tokens to penalise. The keywords are private; `CandidateRule` explains them.
    """
    if not isinstance(name, str):
        raise InputError('give the rule a name, as in @register_candidates("mine")')

    def register(marker: Marker) -> Marker:
        if name in _RULES:
            raise InputError(f"there is already a candidate rule named '{name}'")
        _RULES[name] = CandidateRule(
            name=name,
            marker=marker,
            ngram=ngram,
            takes_detours=takes_detours,
            finds_loops=finds_loops,
        )
        return marker

    return register


def find_rule(name: str) -> CandidateRule:
    """Return the rule that is registered under this name."""
    if name not in _RULES:
        raise InputError(
            f"--ul-candidates must be one of {', '.join(_RULES)}, got {name}; for a rule of your "
            "own, give the folder that registers it as --user-dir"
        )
    return _RULES[name]


@register_candidates("repeat", ngram=NGRAM)
def repeated_ngrams(continuations: Continuations) -> Tensor:
    """Mark every token of an n-gram that came before, as the paper does."""
    cfg = continuations.cfg
    prefix = continuations.prefixes if cfg.ul_count_prefix else None
    return repeat_mask(continuations.tokens, cfg.ul_ngram, prefix=prefix)


@register_candidates("random")
def random_positions(continuations: Continuations) -> Tensor:
    """Mark each position by chance, which is the paper's other rule."""
    tokens = continuations.tokens
    return torch.rand(tokens.shape, device=tokens.device) < continuations.cfg.ul_penalize_prob


@register_candidates("completion", ngram=NGRAM, takes_detours=True)
def completions(continuations: Continuations) -> Tensor:
    """Mark each position where the model's first choice would have completed a repeated n-gram."""
    assert continuations.noted is not None
    return continuations.noted != NO_TOKEN


@dataclass(frozen=True)
class Detours:
    """The search of `completion`: a greedy `Rule` that notes each repeat, and may step around it.

    A continuation that is left in its loop shows how the loop began just once. One that is steered
    clear shows it every few tokens, so an update learns more from the same decoding.
    """

    n: int
    """A choice is unwanted if it would complete an n-gram that came before."""
    probability: float
    """The chance that an unwanted choice is replaced by the best other token."""
    count_prefix: bool
    never: tuple[int, ...]
    """Tokens that are never unwanted."""
    always: tuple[int, ...]
    """Tokens that are unwanted even where they repeat nothing."""

    beam = 1
    takes_notes = True
    samples = True

    def choose(self, scores: Tensor, progress: Progress, padding_idx: int) -> Choice:
        scores[:, padding_idx].fill_(-torch.inf)
        greedy = scores.argmax(dim=1)
        seen = progress.text if self.count_prefix else progress.continuation
        self._rule_out_unwanted(scores, seen, padding_idx)
        alternative_score, alternative = scores.max(dim=1)

        is_unwanted = scores.gather(1, greedy[:, None])[:, 0] == -torch.inf
        has_alternative = alternative_score > -torch.inf
        takes_detour = is_unwanted & has_alternative & (progress.uniforms < self.probability)
        chosen = Generated(
            tokens=torch.where(takes_detour, alternative, greedy),
            unwanted=greedy.masked_fill(~is_unwanted, NO_TOKEN),
            alternatives=alternative,
        )
        return Choice(chosen, progress.totals)

    def _rule_out_unwanted(self, scores: Tensor, seen: Tensor, padding_idx: int) -> None:
        """Set the scores of the tokens that are unwanted after [rows, time] text to -inf."""
        never = token_ids(self.never, scores.device)
        always = token_ids(self.always, scores.device)
        spared_scores = scores.index_select(1, never)
        block_ngrams(scores, seen, self.n, padding_idx)
        scores.index_copy_(1, never, spared_scores)
        scores.index_fill_(1, always, -torch.inf)


@register_candidates("loop", ngram=RULE_NGRAM, finds_loops=True)
def loops(continuations: Continuations) -> Tensor:
    """Mark long repeats that do not quote the prompt."""
    return loop_mask(
        continuations.tokens,
        continuations.cfg.ul_ngram,
        prompt=continuations.prefixes,
        tokenizer=continuations.tokenizer,
    )
