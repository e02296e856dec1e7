"""Telling a real loop from the short repeats of lists and code, and from a quotation."""

import torch
from torch import Tensor

from fairseq_ext.ops.candidates import ngram_tokens, same_ngrams

LOOP_NGRAM, LOOP_TIMES = 10, 3
"""A text loops if some run of so many tokens occurs in it so many times."""

RULE_NGRAM = 8
"""The rule steps in earlier, and still spares the frames of most lists."""


def loop_mask(tokens: Tensor, n: int = RULE_NGRAM, *, prompt: Tensor | None = None) -> Tensor:
    """Mark every token of each n-gram that has occurred before, unless it is a quotation.

    Args:
        tokens: [batch, time] answers. An n-gram that holds `NO_TOKEN` is never marked.
        prompt: [batch, prompt time], with `NO_TOKEN` for padding. An answer may hold an n-gram as
            often as its prompt does.

    Returns:
        [batch, time] booleans.
    """
    earlier = same_ngrams(tokens, tokens, n).tril_(-1).sum(dim=2)
    allowed = 1 if prompt is None else same_ngrams(tokens, prompt, n).sum(dim=2).clamp(min=1)
    return ngram_tokens(earlier >= allowed, n, tokens.size(1))


def times_said(tokens: Tensor, n: int) -> Tensor:
    """How often each row's last n-gram occurs in that row: [batch, time] -> [batch]."""
    if tokens.size(1) < n:
        return torch.zeros_like(tokens[:, 0])
    return (tokens.unfold(1, n, 1) == tokens[:, None, -n:]).all(dim=2).sum(dim=1)


def loops(tokens: Tensor) -> Tensor:
    """Whether each row loops: [batch, time] -> [batch]."""
    return (same_ngrams(tokens, tokens, LOOP_NGRAM).sum(dim=2) >= LOOP_TIMES).any(dim=1)
