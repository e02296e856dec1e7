"""Picking positions and tokens without making the host wait for a GPU."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from fairseq_ext.ops.padding import unflatten


class Selection:
    """The positions that a [batch, time] mask marks, as rows.

    A CPU drops the others, to save their arithmetic. A GPU would have to wait for their number, so
    it keeps them, filled with a value that adds nothing to the loss.
    """

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def rows(self, values: Tensor, fill: float = 0) -> Tensor:
        """Pick the marked positions: [batch, time, ...] -> [rows, ...]."""
        if self.mask.is_cpu:
            return values[self.mask]
        mask = self.mask
        while mask.dim() < values.dim():
            mask = mask[..., None]
        return torch.where(mask, values, fill).flatten(0, self.mask.dim() - 1)

    def restore(self, rows: Tensor, fill: float) -> Tensor:
        """Put [rows] values back at their [batch, time] positions, with `fill` at the others."""
        if self.mask.is_cpu:
            return unflatten(rows, self.mask, fill)
        return torch.where(self.mask, rows.view_as(self.mask), fill)


def count_true(marks: Tensor) -> int | Tensor:
    """Count the true values. On a GPU the count stays there, as a scalar."""
    return int(marks.sum()) if marks.is_cpu else marks.sum()


def among(tokens: Tensor, listed: Sequence[int]) -> Tensor:
    """Mark the tokens that are listed. `torch.isin` does the same, but may wait for a GPU."""
    listed_ids = token_ids(tuple(listed), tokens.device)
    return (tokens[..., None] == listed_ids).any(dim=-1)


@cache
def token_ids(listed: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the ids as a tensor, which is made once and kept, since a CUDA graph may read it."""
    with torch.inference_mode(mode=False):
        return torch.tensor(listed, dtype=torch.int64, device=device)
