"""The loss's two passes over a block of logits, as Triton kernels. Never run on a GPU.

They read and write the logits in their own precision, and reckon in single precision. Importing
this module needs `triton`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _sums(
    logits: tl.tensor, leaders: tl.tensor, out: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    leader = tl.load(leaders + row)
    peak, mass, total = -3e38, 0.0, 0.0  # A finite start, so that -inf is never taken from -inf.
    for start in range(0, WORDS, BLOCK):
        words = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WORDS + words, words < WORDS, 0).to(tl.float32)
        total += tl.sum(values)
        values = tl.where((words < WORDS) & (words != leader), values, -float("inf"))
        higher = tl.maximum(peak, tl.max(values))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    tl.store(out + 3 * row, peak)
    tl.store(out + 3 * row + 1, mass)
    tl.store(out + 3 * row + 2, total / WORDS)


@triton.jit
def _rescale(logits: tl.tensor, terms: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    words = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * WORDS + words, words < WORDS, 0).to(tl.float32)
    # Only the leader, whose entry is written afterwards, can lie above the peak.
    values = tl.exp(tl.minimum(values - tl.load(terms + 3 * row), 0.0))
    values = values * tl.load(terms + 3 * row + 1) - tl.load(terms + 3 * row + 2)
    tl.store(logits + row * WORDS + words, values, words < WORDS)


class TritonPasses:
    """As `TorchPasses`, for contiguous logits in half or single precision."""

    def __init__(self, logits: Tensor, leader: Tensor, with_mean: bool) -> None:
        self._logits, self._leader = logits, leader
        out = logits.new_empty(len(logits), 3, dtype=torch.float32)
        _sums[(len(logits),)](logits, leader.contiguous(), out, logits.size(1), _BLOCK, num_warps=8)
        self.peak, self.others_sum, self.mean = out.split(1, dim=1)

    def write_gradient(
        self, factor: Tensor, shift: Tensor | None, places: Tensor, additions: Tensor
    ) -> None:
        logits, shift = self._logits, torch.zeros_like(factor) if shift is None else shift
        # The sparse entries are small differences of large terms, so they are rounded only once.
        others = (
            (logits.gather(1, places) - self.peak).exp_().masked_fill_(places == self._leader, 0)
        )
        targets = places == places[:, -1:]
        additions = torch.where(targets, (additions * targets).sum(dim=1, keepdim=True), additions)
        sparse = others * factor + additions - shift
        terms = torch.cat([self.peak, factor, shift], dim=1)
        grid = len(logits), triton.cdiv(logits.size(1), _BLOCK)
        _rescale[grid](logits, terms, logits.size(1), _BLOCK, num_warps=8)
        logits.scatter_(1, places, sparse.to(logits.dtype))
