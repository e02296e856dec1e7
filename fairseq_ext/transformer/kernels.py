"""The operations that take a Transformer's time. The layers say what to compute, and these say how.

An engine may bring a subclass with the same results, so that the layers are written only once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_ext.gpu.attention import attend


def joined(layers: tuple[nn.Linear, ...]) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one linear layer that gives the outputs of these side by side."""
    weight = torch.cat([layer.weight for layer in layers])
    return weight, None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])


class Kernels:
    """Plain PyTorch, for any device, with gradients."""

    def linear(self, x: Tensor, *layers: nn.Linear) -> Tensor:
        """[..., inputs] -> [..., outputs of all the layers]"""
        return layers[0](x) if len(layers) == 1 else F.linear(x, *joined(layers))

    def linears(self, x: Tensor, *layers: nn.Linear, rows: Tensor | None = None) -> list[Tensor]:
        """[batch, time, inputs] -> each layer's [batch, time, outputs], or these [rows] of it."""
        parts = self.linear(x, *layers)
        parts = parts if rows is None else parts.index_select(0, rows)
        return list(parts.split([layer.out_features for layer in layers], dim=2))

    def chosen(self, x: Tensor, layer: nn.Linear, outputs: Tensor) -> Tensor:
        """`linear` of a layer without bias, for some [outputs] that never change."""
        return F.linear(x, layer.weight[outputs])

    def table(self, rows: Tensor, times: Tensor, layer: nn.Linear) -> Tensor:
        """`linear` of the first of some [rows, inputs] that never change.

        Each row of `times` [batch, time] counts from 0. The result is [batch, time, outputs].
        """
        return layer(rows[: times.size(1)]).expand(len(times), -1, -1)

    def mask(self, allowed: Tensor, queries: Tensor) -> Tensor:
        """The form for `attend` of [batch, 1, time or 1, keys] booleans, true at least once a row.

        `queries` is any [batch, time] tensor.
        """
        return allowed

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, heads: int, dropout: float
    ) -> Tensor:
        """
        Args:
            query: [batch, queries, width]
            key, value: [batch, keys, width]

        Returns:
            [batch, queries, width]
        """
        query, key, value = (
            x.view(*x.shape[:2], heads, -1).transpose(1, 2) for x in (query, key, value)
        )  # [batch, heads, time, head width]
        mixed = attend(query, key, value, mask, dropout)
        return mixed.transpose(1, 2).flatten(2)


PLAIN = Kernels()
