"""A stock encoder's and decoder's own layers, called directly, for inference.

The stock `forward` reads values back to the host, to see whether a batch has padding. These do not.
Rows must be padded on the right.
"""

from collections.abc import Sequence
from typing import Any

import torch
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules import AdaptiveInput, MultiheadAttention
from torch import Tensor, nn

from fairseq_ext.transformer.attention import (
    Cache,
    Product,
    SelfAttention,
    SourceAttention,
    additive,
    single_product,
)
from fairseq_ext.transformer.weight_sharing import share_weights

Memory = dict[str, list[Tensor]]
"""A stock encoder's output."""


class _AllClusters(nn.Module):
    """Adaptive input that looks each token up in every cluster, in place of sorting them."""

    def __init__(self, stock: AdaptiveInput) -> None:
        super().__init__()
        self.clusters, self._ends = stock.embeddings, stock.cutoff

    def forward(self, tokens: Tensor) -> Tensor:
        x = None
        for cluster, start, end in zip(self.clusters, [0, *self._ends], self._ends, strict=False):
            found = cluster(tokens.clamp(start, end - 1) - start)
            x = found if x is None else torch.where(tokens[..., None] >= start, found, x)
        assert x is not None
        return x


class _Direct:
    """`length` is the most positions of a row, and `dtype` the precision of the products."""

    _STOCK: Any
    _METHODS: tuple[str, ...]

    @classmethod
    def suits(cls, stock: nn.Module) -> bool:
        same = all(getattr(type(stock), m, None) is getattr(cls._STOCK, m) for m in cls._METHODS)
        return same and not getattr(stock, "cross_self_attention", False)

    def __init__(self, stock: nn.Module, length: int, dtype: torch.dtype) -> None:
        if not self.suits(stock):
            kind = type(stock).__name__
            raise NotImplementedError(f"this {kind} is not fairseq's plain Transformer")

        def replace(name: str, module: nn.Module) -> nn.Module | None:
            if isinstance(module, MultiheadAttention):
                return (SelfAttention if name == "self_attn" else SourceAttention)(module, dtype)
            if isinstance(module, AdaptiveInput):
                return _AllClusters(share_weights(module, replace))
            return single_product(dtype, module) if type(module) is nn.Linear else None

        self.module, self.dtype = share_weights(stock, replace), dtype
        for module in self.module.modules():
            if type(module) is not nn.Linear:  # Those may be the first model's own.
                module.training = module.can_use_fastpath = False
        self.padding_idx: int = self.module.padding_idx
        self.dictionary, self._layers = self.module.dictionary, list(self.module.layers.children())
        self._products = [module for module in self.module.modules() if isinstance(module, Product)]
        device = next(stock.parameters()).device
        self._words = torch.full((1, length), self.padding_idx + 1, device=device)
        self._positions: Tensor | None = None
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Renew, in place, what was copied from the weights."""
        for product in self._products:
            product.refresh()
        if self.module.embed_positions is not None:
            table = self.module.embed_positions(self._words)[0]
            self._positions = table if self._positions is None else self._positions.copy_(table)

    def _words_of(self, tokens: Tensor) -> Tensor:
        """[batch, time] -> [time, batch, width]"""
        return self.module.embed_scale * self.module.embed_tokens(tokens.T.contiguous())

    def _placed(self, x: Tensor, places: Tensor | slice) -> Tensor:
        if self._positions is not None:
            x = x + self._positions[places][:, None]
        return _maybe(self.module.layernorm_embedding, x)


class DirectEncoder(_Direct):
    _STOCK = TransformerEncoderBase
    _METHODS = "forward", "forward_scriptable", "forward_embedding"

    def __call__(self, tokens: Tensor) -> Memory:
        padding, module = tokens == self.padding_idx, self.module
        x = _maybe(module.quant_noise, self._placed(self._words_of(tokens), slice(tokens.size(1))))
        mask = additive(padding[:, None, None], self.dtype)
        for layer in self._layers:
            x = layer(x, mask)
            x = x[0] if isinstance(x, tuple) else x
        return {"encoder_out": [_maybe(module.layer_norm, x)], "encoder_padding_mask": [padding]}


class DirectDecoder(_Direct):
    _STOCK = TransformerDecoderBase
    _METHODS = "forward", "extract_features", "extract_features_scriptable"

    def __call__(
        self, tokens: Tensor, encoder_out: Memory, features_only: bool = True
    ) -> tuple[Tensor, None]:
        """The stock call, for [batch, time, width] features."""
        places = torch.arange(tokens.size(1), device=tokens.device)
        return self.features(tokens, places, self.read(encoder_out)), None

    def read(self, memory: Memory) -> list[Tensor]:
        """What the layers need of the sources: a mask, then each layer's keys and values."""
        mask = additive(memory["encoder_padding_mask"][0][:, None, None], self.dtype)
        states = memory["encoder_out"][0].contiguous()
        return [mask, *(layer.encoder_attn.pairs(states) for layer in self._layers)]

    def new_cache(self, batch: int, capacity: int) -> Tensor:
        """[layers, 2, batch, heads, capacity, head width]"""
        heads, width = self._layers[0].self_attn.heads, self._layers[0].self_attn.head_width
        shape = len(self._layers), 2, batch, heads, capacity, width
        return self._words.new_zeros(shape, dtype=self.dtype)

    def features(
        self, tokens: Tensor, places: Tensor, sources: Sequence[Tensor], cache: Tensor | None = None
    ) -> Tensor:
        """[batch, time] tokens at [time] places -> [batch, time, width].

        `sources` is from `read`, or empty. The tokens attend to those before them in `cache`, and
        are added to it.
        """
        module = self.module
        x = _maybe(module.project_in_dim, _maybe(module.quant_noise, self._words_of(tokens)))
        x = self._placed(x, places)
        keys = places if cache is None else torch.arange(cache.size(4), device=places.device)
        mask = additive(keys > places[:, None], self.dtype)[None, None]
        for i, layer in enumerate(self._layers):
            source = (sources[i + 1], sources[0]) if sources else (None, None)
            state = None if cache is None else Cache(cache[i], places)
            x = layer(x, *source, state, self_attn_mask=mask)[0]
        return _maybe(module.project_out_dim, _maybe(module.layer_norm, x).transpose(0, 1))


def _maybe(module: nn.Module | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)
