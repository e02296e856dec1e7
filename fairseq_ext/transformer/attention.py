"""Stand-ins for a stock layer's attention and products, with few kernels and no dropout.

The layer hands its masks, its `encoder_out` and its `incremental_state` to the attention as they
came. So those are prepared once for all layers: a mask is additive and [batch or 1, 1, time or 1,
keys], and `encoder_out` holds the layer's keys and values. States are [time, batch, width].
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from fairseq.modules import MultiheadAttention
from torch import Tensor, nn

from fairseq_ext.gpu.attention import attend


class Product(nn.Module):
    """Linear layers side by side, on a copy of their weights in `dtype`. `refresh` renews that."""

    def __init__(self, dtype: torch.dtype, *layers: nn.Linear) -> None:
        super().__init__()
        if any(type(layer) is not nn.Linear for layer in layers):
            raise NotImplementedError("the attention's projections are not plain linear layers")
        self._layers, outputs = layers, sum(layer.out_features for layer in layers)
        self.weight = layers[0].weight.new_empty(outputs, layers[0].in_features, dtype=dtype)
        self.bias = None if layers[0].bias is None else self.weight.new_empty(outputs)

    @torch.no_grad()
    def refresh(self) -> None:
        torch.cat([layer.weight for layer in self._layers], out=self.weight)
        if self.bias is not None:
            torch.cat([layer.bias for layer in self._layers], out=self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def single_product(dtype: torch.dtype, layer: nn.Linear) -> nn.Module:
    """Autocast would cast the weight at every call."""
    return layer if layer.weight.dtype == dtype else Product(dtype, layer)


def additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


class Cache(NamedTuple):
    pairs: Tensor
    """Keys and values: [2, batch, heads, capacity, head width]"""
    places: Tensor
    """[time], where the new ones go"""


class _Attention(nn.Module):
    def __init__(self, stock: MultiheadAttention, dtype: torch.dtype) -> None:
        super().__init__()
        if stock.bias_k is not None or stock.add_zero_attn:
            raise NotImplementedError("the attention has keys of its own")
        self.heads, self.head_width = stock.num_heads, stock.head_dim
        self.out_proj = single_product(dtype, stock.out_proj)

    def _split(self, x: Tensor) -> Tensor:
        """[time, batch, parts * width] -> [parts, batch, heads, time, head width]"""
        return x.unflatten(2, (-1, self.heads, self.head_width)).permute(2, 1, 3, 0, 4)

    def _mix(self, queries: Tensor, pairs: Tensor, mask: Tensor | None) -> tuple[Tensor, None]:
        mixed = attend(queries, pairs[0], pairs[1], mask)
        return self.out_proj(mixed.permute(2, 0, 1, 3).flatten(2).contiguous()), None


class SelfAttention(_Attention):
    def __init__(self, stock: MultiheadAttention, dtype: torch.dtype) -> None:
        super().__init__(stock, dtype)
        self.project = Product(dtype, stock.q_proj, stock.k_proj, stock.v_proj)

    def _get_input_buffer(self, _: object) -> None:
        """A stock layer asks for fairseq's cache."""

    def forward(
        self,
        query: Tensor,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        incremental_state: Cache | None = None,
        **_: object,
    ) -> tuple[Tensor, None]:
        parts = self._split(self.project(query))
        pairs, cache = parts[1:], incremental_state
        if cache is not None:
            pairs = cache.pairs.index_copy_(3, cache.places, pairs)
        return self._mix(parts[0], pairs, key_padding_mask if attn_mask is None else attn_mask)


class SourceAttention(_Attention):
    def __init__(self, stock: MultiheadAttention, dtype: torch.dtype) -> None:
        super().__init__(stock, dtype)
        self.q_proj = single_product(dtype, stock.q_proj)
        self.project = Product(dtype, stock.k_proj, stock.v_proj)

    def pairs(self, memory: Tensor) -> Tensor:
        """[source, batch, encoder width] -> [2, batch, heads, source, head width]"""
        return self._split(self.project(memory))

    def forward(
        self, query: Tensor, key: Tensor, key_padding_mask: Tensor, **_: object
    ) -> tuple[Tensor, None]:
        return self._mix(self._split(self.q_proj(query))[0], key, key_padding_mask)
