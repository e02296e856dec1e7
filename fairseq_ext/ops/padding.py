"""Rows of differing length in one tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def padded(rows: Sequence[Sequence[int]], pad: int, left: bool = False) -> Tensor:
    """[rows, longest]"""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, True, pad, "left" if left else "right")


def right_padded(padding: Tensor) -> Tensor:
    """The [batch, time] index with which `gather` moves each row's `padding` to its right."""
    return padding.byte().argsort(dim=1, stable=True)


def unflatten(values: Tensor, real: Tensor, fill: float) -> Tensor:
    """The inverse of `padded[real]`: [tokens] and [batch, time] booleans -> [batch, time]."""
    return values.new_full(real.shape, fill).masked_scatter_(real, values)
