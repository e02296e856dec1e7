"""Rules for choosing the next token of a continuation."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fairseq_ext.errors import InputError

SEARCH_HELP = "greedy, beam:N, top-k:N or nucleus:P, each alone or with +block:N"
_SPEC = re.compile(
    r"(?:greedy|beam:(?P<beam>[1-9]\d*)|top-k:(?P<top_k>[1-9]\d*)|nucleus:(?P<top_p>\d*\.?\d+))"
    r"(?:\+block:(?P<block>[1-9]\d*))?"
)


TEXT = 0
"""A record is [rows, lines, time]. This line is the text, and a rule may keep notes on others."""


class Progress(NamedTuple):
    record: Tensor
    """It ends at the latest token, and may be padded on the left."""
    uniforms: Tensor
    """[rows] this step's draws in [0, 1), if the rule samples."""
    totals: Tensor
    """[batch, hypotheses so far] summed log-probabilities, under beam search."""


class Choice(NamedTuple):
    column: Tensor
    """[rows, lines] for the record"""
    totals: Tensor
    parents: Tensor | None = None
    """[rows] the row that each one continues, under beam search."""

    def extend(self, record: Tensor) -> Tensor:
        before = record if self.parents is None else record.index_select(0, self.parents)
        return torch.cat([before, self.column[..., None]], dim=2)


class Rule(Protocol):
    """Hashable and without state. On a GPU it reads nothing back, so that a graph can hold it."""

    def __hash__(self) -> int: ...

    @property
    def beam(self) -> int: ...

    @property
    def lines(self) -> int: ...

    @property
    def samples(self) -> bool: ...

    def choose(self, scores: Tensor, progress: Progress, padding_idx: int) -> Choice:
        """From [rows, vocabulary] logits, which it may overwrite."""


def first_record(prefixes: Tensor, rule: Rule, padding_idx: int) -> Tensor:
    """[batch, time] -> [batch, lines, time]"""
    return torch.nn.functional.pad(prefixes[:, None], (0, 0, 0, rule.lines - 1), value=padding_idx)


def has_ended(tokens: Tensor, eos: int) -> bool:
    """Whether each row of [batch, time] has an end-of-sentence."""
    return bool((tokens == eos).any(dim=1).all())


@dataclass(frozen=True)
class Search:
    """A `Rule`. In a beam all hypotheses have one length, so none is favoured."""

    beam: int = 1
    top_k: int = 0
    top_p: float = 0.0
    block: int = 0
    """No n-gram of this length may come twice in prefix and continuation. 0 allows all."""

    lines = 1

    @classmethod
    def parse(cls, text: str) -> "Search":
        match = _SPEC.fullmatch(text)
        if not match or not 0 < float(match["top_p"] or 1) <= 1:
            raise InputError(f"'{text}' is not a search; give {SEARCH_HELP}, and 0 < P <= 1")
        beam, top_k, top_p, block = match.groups()
        return cls(int(beam or 1), int(top_k or 0), float(top_p or 0), int(block or 0))

    @property
    def samples(self) -> bool:
        return bool(self.top_k or self.top_p)

    def choose(self, scores: Tensor, progress: Progress, padding_idx: int) -> Choice:
        record, uniforms, totals = progress
        if self.beam > 1:
            scores = scores.log_softmax(dim=1)
        scores[:, padding_idx].fill_(-torch.inf)
        block_ngrams(scores, record[:, TEXT], self.block, padding_idx)
        if self.beam == 1:
            chosen = sample(scores, self, uniforms) if self.samples else scores.argmax(dim=1)
            return Choice(chosen[:, None], totals)
        (batch, width), words = totals.shape, scores.size(1)
        extended = (totals.view(-1, 1) + scores).view(batch, -1)
        totals, places = extended.topk(min(self.beam, width * (words - 1)))
        first_rows = width * torch.arange(batch, device=scores.device)[:, None]
        return Choice(
            (places % words).view(-1, 1), totals, (first_rows + places // words).flatten()
        )


GREEDY = Search()


def block_ngrams(scores: Tensor, tokens: Tensor, n: int, padding_idx: int) -> None:
    """Rule out, in [batch, vocabulary] scores, what would repeat an n-gram of [batch, time]."""
    if not 0 < n <= tokens.size(1):
        return
    ngrams = tokens.unfold(1, n, 1)  # [batch, count, n]
    same_start = (ngrams[..., :-1] == tokens[:, None, tokens.size(1) - n + 1 :]).all(dim=2)
    scores.scatter_(1, ngrams[..., -1].masked_fill(~same_start, padding_idx), -torch.inf)


def sample(scores: Tensor, search: Search, uniforms: Tensor) -> Tensor:
    """Draw from the top k or the nucleus: [batch, vocabulary] and [batch] in [0, 1) -> [batch]."""
    probabilities, vocabulary = scores.softmax(dim=1), scores.size(1)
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
