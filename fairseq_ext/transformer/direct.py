"""A stock encoder's and decoder's own layers, called directly, without dropout.

The stock `forward` reads values back to the host, to see whether a batch has padding. These do not,
so a CUDA graph can capture them and the ONNX tracer can follow them.
"""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules import AdaptiveInput, MultiheadAttention, SinusoidalPositionalEmbedding
from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import Tensor, nn

from fairseq_ext.transformer.attention import Attention, KVCache
from fairseq_ext.transformer.embedding import AllClusters, embed, embed_places, maybe
from fairseq_ext.transformer.framed import FramedDecoder, FramedEncoder, framed
from fairseq_ext.transformer.kernels import Kernels
from fairseq_ext.transformer.weight_sharing import share_weights


class Memory(NamedTuple):
    """What a decoder needs of a batch of sources."""

    states: Tensor
    """[batch, source, any]. `DirectDecoder.read` may put more positions before those."""
    real: Tensor
    """[batch, source], false at padding"""

    def select(self, rows: Tensor) -> "Memory":
        return Memory(self.states.index_select(0, rows), self.real.index_select(0, rows))


class _Linear(nn.Module):
    def __init__(self, stock: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self._layers, self._kernels = (stock,), kernels  # No submodule, so `eval` leaves it alone.

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, *self._layers)


def _stand_in(kernels: Kernels, _: str, module: nn.Module) -> nn.Module | None:
    if isinstance(module, MultiheadAttention):
        return Attention(module, kernels)
    if isinstance(module, AdaptiveInput):
        return AllClusters(share_weights(module, partial(_stand_in, kernels)))
    return _Linear(module, kernels) if type(module) is nn.Linear else None


class _Direct:
    _STOCK: ClassVar[tuple[type[nn.Module], ...]]
    _LAYER: ClassVar[type[nn.Module]]
    _METHODS: ClassVar[tuple[str, ...]]

    @classmethod
    def suits(cls, stock: nn.Module) -> bool:
        attentions = (one for one in stock.modules() if isinstance(one, MultiheadAttention))
        kinds = type(stock), *cls._STOCK
        own, *known = ([getattr(kind, name, None) for name in cls._METHODS] for kind in kinds)
        return (
            own in known
            and all(type(x).forward is cls._LAYER.forward for x in _layers_of(stock))
            and all(map(Attention.suits, attentions))
            and not getattr(stock, "cross_self_attention", False)
        )

    def __init__(self, stock: nn.Module, kernels: Kernels) -> None:
        if not self.suits(stock):
            kind = type(stock).__name__
            raise NotImplementedError(f"this {kind} is not fairseq's plain Transformer")
        self.module = share_weights(stock, partial(_stand_in, kernels)).eval()
        self._kernels, self._layers = kernels, _layers_of(self.module)
        for layer in self._layers:
            layer.can_use_fastpath = False


def _layers_of(side: TransformerEncoderBase | TransformerDecoderBase) -> list[Any]:
    return list(side.layers.children())  # Under LayerDrop, iterating the list would skip some.


class DirectEncoder(_Direct):
    _STOCK = (TransformerEncoderBase, FramedEncoder)
    _LAYER = TransformerEncoderLayerBase
    _METHODS = "forward", "forward_scriptable", "forward_embedding"

    def __call__(self, tokens: Tensor) -> Memory:
        """`tokens` is [batch, source], padded on either side."""
        tokens = framed(self.module, tokens)
        real, (x, _) = tokens != self.module.padding_idx, embed(self.module, tokens)
        mask = self._kernels.mask(real[:, None, None], real)
        for layer in self._layers:
            x = layer(x, mask)
            x = x[0] if isinstance(x, tuple) else x
        return Memory(maybe(self.module.layer_norm, x), real)


class DirectDecoder(_Direct):
    _STOCK = (TransformerDecoderBase, FramedDecoder)
    _LAYER = TransformerDecoderLayerBase
    _METHODS = "forward", "extract_features", "extract_features_scriptable"

    def __init__(self, stock: TransformerDecoderBase, kernels: Kernels, positions: int) -> None:
        """A row may have so many `positions`."""
        super().__init__(stock, kernels)
        self._start = stock.start if isinstance(stock, FramedDecoder) else []
        self._lead = len(self._start[:-1])
        self._first = stock.padding_idx + 1 + self._lead
        self._last = positions - 1
        self.cache_parts = 2 * len(self._layers)
        self.width = stock.embed_dim
        if isinstance(stock.embed_positions, SinusoidalPositionalEmbedding):
            # The stock table is replaced as it grows, and a graph would go on reading the old one.
            self.module.embed_positions = SinusoidalPositionalEmbedding(
                self.width, stock.padding_idx, self._first + positions
            )

    def read(self, memory: Memory) -> Memory:
        """With every layer's keys and values in place of the states, so they are computed once.

        Those of a framed decoder's start tokens, but for the last, come before the source's.
        """
        layers = [x for layer in self._layers for x in layer.encoder_attn.projections[1:3]]
        memory = memory._replace(states=self._kernels.linear(memory.states, *layers))
        if not self._lead:
            return memory
        zeros = torch.zeros_like(memory.real[:, :1], dtype=torch.long)
        tokens = torch.cat([zeros + token for token in self._start[:-1]], dim=1)
        cache = KVCache(torch.arange(-self._lead, 0, device=tokens.device)[None])
        self._features(tokens, memory, cache)
        lead = torch.cat(cache.present, dim=2)
        return memory._replace(states=torch.cat([lead, memory.states], dim=1))

    def split(self, pairs: Tensor) -> list[Tensor]:
        """[batch, time, cache parts * width] -> each layer's keys and values"""
        return list(pairs.split([self.width] * self.cache_parts, dim=2))

    def __call__(self, tokens: Tensor, memory: Memory | None, cache: KVCache) -> Tensor:
        """[batch, new] tokens at the cache's places -> [batch, new, width] features.

        `memory` is from `read`.
        """
        if self._start:
            tokens = torch.where(cache.places == 0, self._start[-1], tokens)
        if self._lead and memory is not None:
            cache.lead = self.split(memory.states[:, : self._lead])
            memory = memory._replace(states=memory.states[:, self._lead :])
        return self._features(tokens, memory, cache)

    def _features(self, tokens: Tensor, memory: Memory | None, cache: KVCache) -> Tensor:
        module = self.module
        kernels = self._kernels
        x = module.embed_scale * module.embed_tokens(tokens)
        x = maybe(module.project_in_dim, maybe(module.quant_noise, x))
        if module.embed_positions is not None:
            x = x + embed_places(module, cache.places.clamp(max=self._last) + self._first)
        x = maybe(module.layernorm_embedding, x)
        own = kernels.mask(cache.visible()[:, None], tokens)
        pairs = [] if memory is None else self.split(memory.states)
        source = None if memory is None else kernels.mask(memory.real[:, None, None], tokens)
        for i, layer in enumerate(self._layers):
            pair = pairs[2 * i : 2 * i + 2] or None
            x = layer(x, pair, source, cache, self_attn_padding_mask=own)[0]
        return maybe(module.project_out_dim, maybe(module.layer_norm, x))
