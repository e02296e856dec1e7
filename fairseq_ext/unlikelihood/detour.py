"""Greedy search that notes each time it is about to repeat itself, and may take a detour.

A continuation that is left in its loop shows how the loop began just once. One that is steered
clear shows it every few tokens, so an update learns more from the same decoding.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.unlikelihood.search import block_ngrams


@dataclass
class Detours:
    """Chooses the tokens of one rollout."""

    n: int
    probability: float
    """The chance that an unwanted choice is replaced by the best other token."""
    count_prefix: bool
    never: list[int]
    always: list[int]
    padding_idx: int
    _unwanted: list[Tensor] = field(default_factory=list)
    _others: list[Tensor] = field(default_factory=list)

    def __call__(self, scores: Tensor, text: Tensor) -> Tensor:
        """[batch, vocabulary] scores and [batch, time] text -> [batch] tokens."""
        first, spared = scores.argmax(dim=1), scores[:, self.never]
        seen = text if self.count_prefix else text[:, text.size(1) - len(self._unwanted) :]
        block_ngrams(scores, seen, self.n, self.padding_idx)
        scores[:, self.never] = spared
        scores[:, self.always] = -torch.inf
        best, other = scores.max(dim=1)
        unwanted = scores.gather(1, first[:, None])[:, 0] == -torch.inf
        self._unwanted.append(first.masked_fill(~unwanted, NO_TOKEN))
        self._others.append(other)
        leave = unwanted & (best > -torch.inf) & (torch.rand_like(best) < self.probability)
        return torch.where(leave, other, first)

    def unwanted(self) -> Tensor:
        """[batch, steps]: greedy search's unwanted choices, and `NO_TOKEN` at the other steps."""
        return torch.stack(self._unwanted, dim=1)

    def others(self) -> Tensor:
        """[batch, steps]: the best token that is not unwanted."""
        return torch.stack(self._others, dim=1)
