"""Greedy search that notes each time it is about to repeat itself, and may take a detour.

A continuation that is left in its loop shows how the loop began just once. One that is steered
clear shows it every few tokens, so an update learns more from the same decoding.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fairseq_ext.generate.rules import Choice, Generated, Progress, block_ngrams
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.selection import token_ids


@dataclass(frozen=True)
class Detours:
    """A `Rule`."""

    n: int
    probability: float
    """The chance that an unwanted choice is replaced by the best other token."""
    count_prefix: bool
    never: tuple[int, ...]
    always: tuple[int, ...]

    beam = 1
    takes_notes = True
    samples = True

    def choose(self, scores: Tensor, progress: Progress, padding_idx: int) -> Choice:
        never, always = (token_ids(tokens, scores.device) for tokens in (self.never, self.always))
        scores[:, padding_idx].fill_(-torch.inf)
        first = scores.argmax(dim=1)
        spared = scores.index_select(1, never)
        seen = progress.text if self.count_prefix else progress.own
        block_ngrams(scores, seen, self.n, padding_idx)
        scores.index_copy_(1, never, spared).index_fill_(1, always, -torch.inf)
        best, other = scores.max(dim=1)
        unwanted = scores.gather(1, first[:, None])[:, 0] == -torch.inf
        leave = unwanted & (best > -torch.inf) & (progress.uniforms < self.probability)
        chosen = torch.where(leave, other, first)
        noted = Generated(chosen, first.masked_fill(~unwanted, NO_TOKEN), other)
        return Choice(noted, progress.totals)
