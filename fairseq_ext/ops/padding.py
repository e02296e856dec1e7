"""Rows of differing length in one tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

NO_TOKEN = -100
"""Fills the unused places among targets and candidates. It is torch's usual `ignore_index`."""


def padded(rows: Sequence[Sequence[int]], pad: int, left: bool = False) -> Tensor:
    """Stack lists of token ids as [rows, longest], filled up with `pad` on the right or left."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    side = "left" if left else "right"
    return pad_sequence(tensors, batch_first=True, padding_value=pad, padding_side=side)


def padding_last_order(is_padding: Tensor) -> Tensor:
    """Return the [batch, time] index with which `gather` moves each row's padding to its right."""
    return is_padding.byte().argsort(dim=1, stable=True)


def unflatten(values: Tensor, real: Tensor, fill: float) -> Tensor:
    """Put [tokens] values where [batch, time] booleans are true: the inverse of `padded[real]`."""
    return values.new_full(real.shape, fill).masked_scatter_(real, values)
