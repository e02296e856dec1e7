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
        """[batch, time, ...] -> [rows, ...]"""
        if self.mask.is_cpu:
            return values[self.mask]
        mask = self.mask.view(*self.mask.shape, *[1] * (values.dim() - self.mask.dim()))
        return torch.where(mask, values, fill).flatten(0, self.mask.dim() - 1)

    def restore(self, rows: Tensor, fill: float) -> Tensor:
        """[rows] -> [batch, time]"""
        if self.mask.is_cpu:
            return unflatten(rows, self.mask, fill)
        return torch.where(self.mask, rows.view_as(self.mask), fill)


def count(values: Tensor) -> int | Tensor:
    """The sum. On a GPU it stays there, as a scalar."""
    return int(values.sum()) if values.is_cpu else values.sum()


def among(tokens: Tensor, listed: Sequence[int]) -> Tensor:
    """`torch.isin`, which may wait."""
    return (tokens[..., None] == token_ids(tuple(listed), tokens.device)).any(dim=-1)


@cache
def token_ids(listed: tuple[int, ...], device: torch.device) -> Tensor:
    """[len(listed)], copied to the device once and kept, since a CUDA graph may read it."""
    with torch.inference_mode(False):
        return torch.tensor(listed, dtype=torch.int64, device=device)
