"""Rules for choosing the next token of a text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_ext.errors import InputError

SEARCH_HELP = (
    "greedy, beam:N, temperature:T, top-k:N or nucleus:P, each alone or with any of +block:N, "
    "+block-own:N and +repetition_penalty:R, and the last two with +temperature:T"
)
_WHOLE, _REAL = r"[1-9]\d*", r"(?=[0.]*[1-9])\d*\.?\d+"  # Both are above 0.
_METHODS = {
    "beam": ("beam", _WHOLE),
    "top-k": ("top_k", _WHOLE),
    "nucleus": ("top_p", _REAL),
    "temperature": ("temperature", _REAL),
}
_ADDITIONS = {
    "block": ("block", _WHOLE),
    "block-own": ("block_own", _WHOLE),
    "repetition_penalty": ("penalty", _REAL),
    "temperature": ("temperature", _REAL),
}


class Generated(NamedTuple):
    """Tokens, and what a rule has noted at each of them. All parts have one shape."""

    tokens: Tensor
    unwanted: Tensor | None = None
    """Greedy search's choice where the rule has found it a repeat, and `NO_TOKEN` elsewhere."""
    others: Tensor | None = None
    """The best token that is no repeat."""

    @classmethod
    def blank(cls, like: Tensor, rule: "Rule") -> "Generated":
        return cls(*(like.new_empty(like.shape) for _ in range(3 if rule.takes_notes else 1)))

    @staticmethod
    def stack(rows: Sequence["Generated"], pad: int) -> "Generated":
        """[length] each -> [rows, longest]"""
        return rows[0].map(lambda *parts: pad_sequence(list(parts), True, pad), *rows[1:])

    def parts(self) -> list[Tensor]:
        return [part for part in self if part is not None]

    def map(self, function: Callable[..., Tensor], *more: "Generated") -> "Generated":
        """`function` of each part, and of the same part of any `more`."""
        return Generated(*map(function, self.parts(), *(one.parts() for one in more)))

    def at(self, *index: Any) -> "Generated":
        return self.map(lambda part: part[index])

    def extend(self, chosen: "Generated", parents: Tensor | None) -> "Generated":
        """[rows, time] and a step's [rows] -> [rows, time + 1]"""
        before = self if parents is None else self.map(lambda part: part.index_select(0, parents))
        return before.map(lambda part, new: torch.cat([part, new[:, None]], dim=1), chosen)


class Progress(NamedTuple):
    text: Tensor
    """[rows, time] up to the latest token, with the prompt. It may be padded on the left."""
    own: Tensor
    """The same without the prompt."""
    uniforms: Tensor
    """[rows] this step's draws in [0, 1), if the rule samples."""
    totals: Tensor
    """[batch, hypotheses so far] summed log-probabilities, under beam search."""


class Choice(NamedTuple):
    chosen: Generated
    """[rows]"""
    totals: Tensor
    parents: Tensor | None = None
    """[rows] the row that each one continues, under beam search."""


class Rule(Protocol):
    """Hashable and without state. On a GPU it reads nothing back, so that a graph can hold it."""

    def __hash__(self) -> int: ...

    @property
    def beam(self) -> int: ...

    @property
    def takes_notes(self) -> bool: ...

    @property
    def samples(self) -> bool: ...

    def choose(self, scores: Tensor, progress: Progress, padding_idx: int) -> Choice:
        """From [rows, vocabulary] logits, which it may overwrite."""


@dataclass(frozen=True)
class GenerationConfig:
    """A `Rule`: greedy search, a beam or sampling."""

    beam: int = 1
    top_k: int = 0
    top_p: float = 0.0
    block: int = 0
    """No n-gram of this length may come twice in prefix and continuation. 0 allows all."""
    block_own: int = 0
    """The same for the continuation alone, which may then quote its prefix."""
    penalty: float = 1.0
    """The `repetition_penalty` of `transformers`, on each token of prefix and continuation."""
    temperature: float = 0.0
    """It divides the logits before a draw. 0 stands for none."""

    takes_notes = False

    @classmethod
    def parse(cls, text: str) -> "GenerationConfig":
        settings: dict[str, Any] = {}
        error = InputError(f"'{text}' is not a search; give {SEARCH_HELP}, and 0 < P <= 1")
        for place, part in enumerate(text.split("+")):
            name, _, value = part.partition(":")
            field, pattern = (_ADDITIONS if place else _METHODS).get(name, ("", ""))
            if field and field not in settings and re.fullmatch(pattern, value):
                settings[field] = int(value) if pattern == _WHOLE else float(value)
            elif place or part != "greedy":
                raise error
        is_drawn = not text.startswith(("greedy", "beam"))
        if settings.get("top_p", 1) > 1 or ("temperature" in settings and not is_drawn):
            raise error
        return cls(**settings)

    @property
    def samples(self) -> bool:
        return bool(self.top_k or self.top_p or self.temperature)

    def choose(self, scores: Tensor, progress: Progress, padding_idx: int) -> Choice:
        text, own, uniforms, totals = progress
        if self.beam > 1:
            scores = scores.log_softmax(dim=1)
        scores[:, padding_idx].fill_(-torch.inf)
        if self.penalty != 1:
            seen = scores.gather(1, text)
            lowered = torch.where(seen < 0, seen * self.penalty, seen / self.penalty)
            scores.scatter_(1, text, lowered)
        block_ngrams(scores, text, self.block, padding_idx)
        block_ngrams(scores, own, self.block_own, padding_idx)
        if self.beam == 1:
            chosen = sample(scores, self, uniforms) if self.samples else scores.argmax(dim=1)
            return Choice(Generated(chosen), totals)
        (batch, width), words = totals.shape, scores.size(1)
        extended = (totals.view(-1, 1) + scores).view(batch, -1)
        totals, places = extended.topk(min(self.beam, width * (words - 1)))
        first_rows = width * torch.arange(batch, device=scores.device)[:, None]
        chosen = (places % words).flatten()
        parents = (first_rows + places // words).flatten()
        return Choice(Generated(chosen), totals, parents)


GREEDY = GenerationConfig()


def block_ngrams(scores: Tensor, tokens: Tensor, n: int, padding_idx: int) -> None:
    """Rule out, in [batch, vocabulary] scores, what would repeat an n-gram of [batch, time]."""
    if not 0 < n <= tokens.size(1):
        return
    ngrams = tokens.unfold(1, n, 1)  # [batch, count, n]
    same_start = (ngrams[..., :-1] == tokens[:, None, tokens.size(1) - n + 1 :]).all(dim=2)
    scores.scatter_(1, ngrams[..., -1].masked_fill(~same_start, padding_idx), -torch.inf)


def sample(scores: Tensor, search: GenerationConfig, uniforms: Tensor) -> Tensor:
    """Draw a token for each row: [batch, vocabulary] and [batch] in [0, 1) -> [batch]."""
    if search.temperature:
        scores = (scores - scores.amax(dim=1, keepdim=True)) / search.temperature
    probabilities = scores.softmax(dim=1)
    vocabulary = scores.size(1)
    if not (search.top_k or search.top_p):
        cumulative = probabilities.cumsum(dim=1)
        return torch.searchsorted(cumulative, (1 - uniforms[:, None]) * cumulative[:, -1:])[:, 0]
    size = search.top_k or (64 if scores.is_cpu else vocabulary)  # A GPU cannot look first.
    best, tokens = probabilities.topk(min(size, vocabulary))
    if search.top_p:
        while size < vocabulary and best.sum(dim=1).min() < search.top_p:  # Cheaper than a sort.
            size *= 8
            best, tokens = probabilities.topk(min(size, vocabulary))
        best = best.masked_fill(best.cumsum(dim=1) - best >= search.top_p, 0)
    cumulative = best.cumsum(dim=1)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])
    return tokens.gather(1, drawn)[:, 0]
