"""Rules for choosing the next token of a continuation."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from fairseq_ext.errors import InputError

SEARCH_HELP = "greedy, beam:N, top-k:N or nucleus:P, each alone or with +block:N"
_SPEC = re.compile(
    r"(?:greedy|beam:(?P<beam>[1-9]\d*)|top-k:(?P<top_k>[1-9]\d*)|nucleus:(?P<top_p>\d*\.?\d+))"
    r"(?:\+block:(?P<block>[1-9]\d*))?"
)


@dataclass(frozen=True)
class Search:
    beam: int = 1
    top_k: int = 0
    top_p: float = 0.0
    block: int = 0
    """No n-gram of this length may come twice in prefix and continuation. 0 allows all."""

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
    size = search.top_k or 64
    best, tokens = probabilities.topk(min(size, vocabulary))
    if search.top_p:
        while size < vocabulary and best.sum(dim=1).min() < search.top_p:  # Cheaper than a sort.
            size *= 8
            best, tokens = probabilities.topk(min(size, vocabulary))
        best = best.masked_fill(best.cumsum(dim=1) - best >= search.top_p, 0)
    cumulative = best.cumsum(dim=1)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])
    return tokens.gather(1, drawn)[:, 0]
