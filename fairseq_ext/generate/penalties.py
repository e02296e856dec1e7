"""The penalties with which a search fights repeats, without any training.

Each lowers [rows, vocabulary] scores in place, given [rows, time] tokens. Those may be padded on
the left with a token whose score is already -inf. None reads anything back from a GPU.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

# The defaults of llama.cpp's DRY sampler.
DRY_WINDOW = 64
DRY_BREAKERS = ("\n", ":", '"', "*")
_DRY_BASE = 1.75
_DRY_SHORTEST_REPEAT = 2

_DRY_LONGEST_REPEAT = 32  # Its penalty is in the millions, so a longer one would change nothing.
_BEFORE_TEXT = -1


def penalize_repetition(scores: Tensor, tokens: Tensor, penalty: float) -> None:
    """Scale the scores of the tokens, as `repetition_penalty` does in `transformers`."""
    seen = scores.gather(1, tokens)
    lowered = torch.where(seen < 0, seen * penalty, seen / penalty)
    scores.scatter_(1, tokens, lowered)


def penalize_presence(scores: Tensor, tokens: Tensor, penalty: float) -> None:
    """Take a constant from the scores of the tokens, as `presence_penalty` does in vLLM."""
    scores.scatter_(1, tokens, scores.gather(1, tokens) - penalty)


def block_ngrams(scores: Tensor, tokens: Tensor, n: int, padding_idx: int) -> None:
    """Rule out each token that would repeat an n-gram."""
    if 0 < n <= tokens.size(1):
        scores.scatter_(1, ngram_completions(tokens, n, padding_idx), -torch.inf)


def ngram_completions(tokens: Tensor, n: int, padding_idx: int) -> Tensor:
    """List, for [rows, time] texts of at least n tokens, the tokens that would repeat an n-gram.

    The result is [rows, n-grams], with padding in the unused places.
    """
    ngrams = tokens.unfold(1, n, 1)  # [rows, count, n]
    latest = tokens[:, None, tokens.size(1) - n + 1 :]  # [rows, 1, n - 1]
    has_same_start = (ngrams[..., :-1] == latest).all(dim=2)
    return ngrams[..., -1].masked_fill(~has_same_start, padding_idx)


def penalize_dry(
    scores: Tensor, tokens: Tensor, multiplier: float, breakers: tuple[int, ...], padding_idx: int
) -> None:
    """Lower each token that would extend a repeat, as the DRY sampler does in llama.cpp.

    After a repeat of n tokens, with n at least 2, it loses `multiplier * 1.75 ** (n - 2)`. A repeat
    holds none of the `breakers`, and they lose nothing.
    """
    if tokens.size(1) <= _DRY_SHORTEST_REPEAT:
        return
    backwards = tokens.flip(1)
    is_breaker = _token_table((*breakers, padding_idx), scores.size(1), scores.device)[backwards]

    # Stretch k reads backwards from k tokens before the end, so the text's own end is stretch 0.
    longest = min(_DRY_LONGEST_REPEAT, tokens.size(1))
    filled = F.pad(backwards, (0, longest - 1), value=_BEFORE_TEXT)
    stretches = filled.unfold(1, longest, 1)  # [rows, time, longest]
    agrees = (stretches[:, 1:] == stretches[:, :1]) & ~is_breaker[:, None, :longest]
    lengths = agrees.cumprod(dim=2, dtype=torch.uint8).sum(dim=2)  # [rows, time - 1]

    followers = backwards[:, :-1]  # The token that came after each earlier stretch.
    is_spared = (lengths < _DRY_SHORTEST_REPEAT) | is_breaker[:, :-1]
    penalties = multiplier * _DRY_BASE ** (lengths - _DRY_SHORTEST_REPEAT)
    lowered = scores.gather(1, followers) - penalties.masked_fill(is_spared, 0)
    scores.scatter_reduce_(1, followers, lowered, "amin")  # A token's longest repeat counts.


@cache
def _token_table(listed: tuple[int, ...], size: int, device: torch.device) -> Tensor:
    """Return [size] booleans, true at the listed ids. It is kept, as a CUDA graph may read it."""
    with torch.inference_mode(mode=False):
        table = torch.zeros(size, dtype=torch.bool)
        table[list(listed)] = True
        return table.to(device)
