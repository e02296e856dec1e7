"""A student's layers, rebuilt for inference on an x86 CPU.

The weights are packed once for oneDNN, projections of the same input are joined, padding stays out
of the matrix products, and the positional attention's scores are computed once for each length.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_ext.models.fast_cpu import has_bfloat16
from fairseq_ext.models.layer import LayerContext
from fairseq_ext.ops.products import packed_linear, suits_onednn

_FEW_ROWS = 4  # Up to here torch's fused attention wins; above it, plain batched products do.


def freeze(model: Any, bfloat16: bool = False) -> Any:
    """Rebuild a single-precision CPU student in place, and leave any other as it is.

    After that it can decode, but neither train, move nor be saved. `bfloat16` is ignored on a CPU
    without those instructions.
    """
    if not suits_onednn(next(model.parameters())) or isinstance(
        model.decoder.output_projection, _Linear
    ):
        return model
    dtype = torch.bfloat16 if bfloat16 and has_bfloat16() else torch.float32
    model.requires_grad_(False).eval()
    encoder, decoder = model.encoder, model.decoder
    encoder.layers = nn.ModuleList([_EncoderLayers(encoder.layers, dtype)])
    decoder.layers = nn.ModuleList([_DecoderLayers(decoder.layers, decoder.positions, dtype)])
    decoder.output_projection = _Linear(dtype, decoder.output_projection)
    return model


class _Linear(nn.Module):
    """Several linear layers of one input, as one."""

    def __init__(self, dtype: torch.dtype, *layers: Any) -> None:
        super().__init__()
        weight = torch.cat([layer.weight for layer in layers])
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self.run, self._dtype = packed_linear(weight, bias, dtype), dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x.to(self._dtype))


class _Packing:
    """Between [batch, time, width] and the [tokens, width] of its real positions."""

    def __init__(self, real: Tensor) -> None:
        self._shape, self._taken, self._places = real.shape, None, None
        if not real.all():
            self._taken = real.flatten().nonzero()[:, 0]
            self._places = (real.flatten().cumsum(0) - 1).clamp_(min=0)

    def pack(self, x: Tensor) -> Tensor:
        x = x.reshape(self._shape.numel(), -1)
        return x if self._taken is None else x.index_select(0, self._taken)

    def unpack(self, x: Tensor, *width: int) -> Tensor:
        """Padding gets a neighbour's values. `width` splits the last dimension."""
        x = x if self._places is None else x.index_select(0, self._places)
        return x.view(*self._shape, *width, -1)

    def heads(self, x: Tensor, parts: int, heads: int) -> Tensor:
        """[tokens, parts * width] -> [parts, batch, heads, time, head width]"""
        return self.unpack(x, parts, heads).permute(2, 0, 3, 1, 4)


def _additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    if len(query) <= _FEW_ROWS:
        return F.scaled_dot_product_attention(query, key, value, mask)
    scores = torch.add(mask, query @ key.transpose(2, 3), alpha=query.size(3) ** -0.5)
    return scores.softmax(dim=3) @ value


class _Block:
    """A residual block that starts with some projections and ends with one."""

    def __init__(
        self, layer: Any, norm: Any, first: list[Any], last: Any, dtype: torch.dtype
    ) -> None:
        self._norm = norm.normalized_shape, norm.weight.to(dtype), norm.bias.to(dtype), norm.eps
        self._before = layer.normalize_before
        self._first, self._last = _Linear(dtype, *first).run, _Linear(dtype, last).run

    def start(self, x: Tensor) -> Tensor:
        return self._first(torch.layer_norm(x, *self._norm) if self._before else x)

    def finish(self, x: Tensor, inner: Tensor) -> Tensor:
        x = self._last(inner).add_(x)
        return x if self._before else torch.layer_norm(x, *self._norm)


class _Layer:
    """The two blocks that encoder and decoder layers share."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        attention = layer.self_attn
        first = [attention.q_proj, attention.k_proj, attention.v_proj]
        self.heads, self._activation = attention.num_heads, layer.activation_fn
        self._self = _Block(layer, layer.self_attn_layer_norm, first, attention.out_proj, dtype)
        self._feed = _Block(layer, layer.final_layer_norm, [layer.fc1], layer.fc2, dtype)

    def attend_to_self(self, x: Tensor, packing: _Packing, mask: Tensor) -> Tensor:
        query, key, value = packing.heads(self._self.start(x), 3, self.heads).unbind()
        return self._self.finish(x, packing.pack(_attend(query, key, value, mask).transpose(1, 2)))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._feed.finish(x, self._activation(self._feed.start(x)))


class _DecoderLayer(_Layer):
    def __init__(self, layer: Any, positions: Tensor, dtype: torch.dtype) -> None:
        super().__init__(layer, dtype)
        over, norm = layer.encoder_attn, layer.encoder_attn_layer_norm
        self._encoder = _Block(layer, norm, [over.q_proj], over.out_proj, dtype)
        self._memory = _Linear(dtype, over.k_proj, over.v_proj).run
        self._positional = None
        if layer.positional:
            over, norm = layer.positional_attn, layer.positional_attn_layer_norm
            self._positional = _Block(layer, norm, [over.v_proj], over.out_proj, dtype)
            query, key = (
                project(positions).unflatten(1, (self.heads, -1)).transpose(0, 1)
                for project in (over.q_proj, over.k_proj)
            )  # [heads, time, head width]
            scale = query.size(2) ** -0.5
            self._scores = lru_cache(64)(lambda n: scale * query[:, :n] @ key[:, :n].mT)

    def attend_to_positions(self, x: Tensor, packing: _Packing, mask: Tensor) -> Tensor:
        if self._positional is None:
            return x
        value = packing.heads(self._positional.start(x), 1, self.heads)[0]
        weights = (self._scores(value.size(2)) + mask).softmax(dim=3).to(value.dtype)
        return self._positional.finish(x, packing.pack((weights @ value).transpose(1, 2)))

    def attend_to_memory(
        self, x: Tensor, packing: _Packing, memory: Tensor, mask: Tensor, rows: Tensor | None
    ) -> Tensor:
        query = packing.heads(self._encoder.start(x), 1, self.heads)[0]
        both = self._memory(memory)  # Once for a sentence, however many rows decode it.
        both = (both if rows is None else both[rows]).unflatten(2, (2, self.heads, -1))
        key, value = both.permute(2, 0, 3, 1, 4).unbind()
        return self._encoder.finish(
            x, packing.pack(_attend(query, key, value, mask).transpose(1, 2))
        )


class _EncoderLayers(nn.Module):
    load_to_BT = False  # The encoder of fairseq 0.12.2 asks its first layer.

    def __init__(self, layers: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._layers, self._dtype = [_Layer(layer, dtype) for layer in layers], dtype

    def forward(self, x: Tensor, encoder_padding_mask: Tensor | None) -> Tensor:
        """[source, batch, width] -> the same, as a stock encoder layer does."""
        x = x.transpose(0, 1)
        real = (
            torch.ones(x.shape[:2], dtype=torch.bool)
            if encoder_padding_mask is None
            else ~encoder_padding_mask
        )
        packing, mask = _Packing(real), _additive(real[:, None, None], self._dtype)
        x = packing.pack(x).to(self._dtype)
        for layer in self._layers:
            x = layer.feed_forward(layer.attend_to_self(x, packing, mask))
        return packing.unpack(x.float()).transpose(0, 1)


class _DecoderLayers(nn.Module):
    def __init__(self, layers: Any, positions: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self._layers, self._dtype = [_DecoderLayer(one, positions, dtype) for one in layers], dtype

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        """[batch, target, width] -> the same."""
        packing, memory = _Packing(context.output_mask[:, 0, 0]), context.memory.to(self._dtype)
        self_mask, output_mask, memory_mask = (
            _additive(allowed, self._dtype)
            for allowed in (context.self_mask, context.output_mask, context.memory_mask)
        )
        x = packing.pack(x).to(self._dtype)
        for layer in self._layers:
            x = layer.attend_to_self(x, packing, self_mask)
            x = layer.attend_to_positions(x, packing, output_mask)
            x = layer.attend_to_memory(x, packing, memory, memory_mask, context.rows)
            x = layer.feed_forward(x)
        return packing.unpack(x.float())
