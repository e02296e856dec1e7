"""Rows of differing length in one tensor."""

from torch import Tensor


def right_padded(padding: Tensor) -> Tensor:
    """The [batch, time] index with which `gather` moves each row's `padding` to its right."""
    return padding.byte().argsort(dim=1, stable=True)


def unflatten(values: Tensor, real: Tensor, fill: float) -> Tensor:
    """The inverse of `padded[real]`: [tokens] and [batch, time] booleans -> [batch, time]."""
    return values.new_full(real.shape, fill).masked_scatter_(real, values)
