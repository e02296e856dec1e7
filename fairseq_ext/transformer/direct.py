"""A stock encoder's and decoder's own layers, called directly, without dropout.

The stock `forward` reads values back to the host, to see whether a batch has padding. These do not,
so a CUDA graph can capture them and the ONNX tracer can follow them.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import torch
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules import AdaptiveInput, MultiheadAttention, SinusoidalPositionalEmbedding
from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import Tensor, nn

from fairseq_ext.transformer.attention import CachedAttention, KVCache
from fairseq_ext.transformer.embedding import (
    DenseAdaptiveInput,
    apply_optional,
    embed_positions,
    embed_source,
)
from fairseq_ext.transformer.kernels import Kernels
from fairseq_ext.transformer.special_tokens import (
    SpecialTokensDecoder,
    SpecialTokensEncoder,
    add_special_tokens,
)
from fairseq_ext.transformer.weight_sharing import share_weights


class Memory(NamedTuple):
    """What a decoder needs of a batch of sources."""

    states: Tensor
    """[batch, source, any]. `DirectDecoder.project_memory` may put more positions before those."""
    real: Tensor
    """[batch, source], false at padding"""

    def select(self, rows: Tensor) -> "Memory":
        return Memory(self.states.index_select(0, rows), self.real.index_select(0, rows))


class _KernelLinear(nn.Module):
    """A stand-in for a linear layer, which runs it on `kernels`."""

    def __init__(self, stock: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self._layers = (stock,)  # In a tuple it is no submodule, so `eval` leaves it alone.
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._layers[0])


def _build_stand_in(kernels: Kernels, _name: str, module: nn.Module) -> nn.Module | None:
    """Return what takes a stock submodule's place, or None if it stays."""
    if isinstance(module, MultiheadAttention):
        return CachedAttention(module, kernels)
    if isinstance(module, AdaptiveInput):
        on_kernels = share_weights(module, partial(_build_stand_in, kernels))
        return DenseAdaptiveInput(on_kernels)
    if type(module) is nn.Linear:
        return _KernelLinear(module, kernels)
    return None


def _all_layers(
    stack: TransformerEncoderBase | TransformerDecoderBase,
) -> list[TransformerEncoderLayerBase | TransformerDecoderLayerBase]:
    return list(stack.layers.children())  # Under LayerDrop, iterating the list would skip some.


class _DirectStack:
    """What a direct encoder and a direct decoder share: a second module on the stock weights."""

    _KNOWN_CLASSES: ClassVar[tuple[type[nn.Module], ...]]
    _LAYER_CLASS: ClassVar[type[nn.Module]]
    _BYPASSED_METHODS: ClassVar[tuple[str, ...]]
    """These are not called, so a subclass that overrides one computes something else."""

    @classmethod
    def suits(cls, stock: nn.Module) -> bool:
        """Return whether calling a module's layers directly gives what its `forward` does."""
        known_methods = [cls._bypassed_methods_of(known) for known in cls._KNOWN_CLASSES]
        if cls._bypassed_methods_of(type(stock)) not in known_methods:
            return False
        for layer in _all_layers(stock):
            if type(layer).forward is not cls._LAYER_CLASS.forward:
                return False
        for module in stock.modules():
            if isinstance(module, MultiheadAttention) and not CachedAttention.suits(module):
                return False
        return not getattr(stock, "cross_self_attention", False)

    @classmethod
    def _bypassed_methods_of(cls, module_class: type[nn.Module]) -> list[object]:
        return [getattr(module_class, name, None) for name in cls._BYPASSED_METHODS]

    def __init__(self, stock: nn.Module, kernels: Kernels) -> None:
        if not self.suits(stock):
            class_name = type(stock).__name__
            raise NotImplementedError(f"this {class_name} is not fairseq's plain Transformer")
        self.module = share_weights(stock, partial(_build_stand_in, kernels)).eval()
        self._kernels = kernels
        self._layers = _all_layers(self.module)
        for layer in self._layers:
            layer.can_use_fastpath = False


class DirectEncoder(_DirectStack):
    """A stock encoder's layers, on `kernels`."""

    _KNOWN_CLASSES = (TransformerEncoderBase, SpecialTokensEncoder)
    _LAYER_CLASS = TransformerEncoderLayerBase
    _BYPASSED_METHODS = ("forward", "forward_scriptable", "forward_embedding")

    def __call__(self, tokens: Tensor) -> Memory:
        """Encode [batch, source] tokens, which may be padded on either side."""
        tokens = add_special_tokens(self.module, tokens)
        real = tokens != self.module.padding_idx
        x, _ = embed_source(self.module, tokens)
        mask = self._kernels.mask(real[:, None, None], real)
        for layer in self._layers:
            x = layer(x, mask)
            if isinstance(x, tuple):  # With `return_fc`, it adds its feed-forward's output.
                x, _ = x
        return Memory(apply_optional(self.module.layer_norm, x), real)


class DirectDecoder(_DirectStack):
    """A stock decoder's layers, on `kernels` and a `KVCache`.

    If the decoder starts from a prefix of special tokens, the last of them takes place 0. The keys
    and values of the others travel in the `Memory`, before those of the source.
    """

    _KNOWN_CLASSES = (TransformerDecoderBase, SpecialTokensDecoder)
    _LAYER_CLASS = TransformerDecoderLayerBase
    _BYPASSED_METHODS = ("forward", "extract_features", "extract_features_scriptable")

    def __init__(self, stock: TransformerDecoderBase, kernels: Kernels, positions: int) -> None:
        """Prepare for rows of at most so many `positions`."""
        super().__init__(stock, kernels)
        self._start_token: int | None = None
        self._cached_prefix: list[int] = []
        if isinstance(stock, SpecialTokensDecoder):
            self._start_token = stock.prefix[-1]
            self._cached_prefix = stock.prefix[:-1]
        self._position_offset = stock.padding_idx + 1 + len(self._cached_prefix)
        self._last_place = positions - 1
        self.cache_parts = 2 * len(self._layers)  # Each layer has keys and values.
        self.width = stock.embed_dim
        if isinstance(stock.embed_positions, SinusoidalPositionalEmbedding):
            # The stock table is replaced as it grows, and a graph would go on reading the old one.
            self.module.embed_positions = SinusoidalPositionalEmbedding(
                self.width, stock.padding_idx, self._position_offset + positions
            )

    def project_memory(self, memory: Memory) -> Memory:
        """Replace the encoder's states by every layer's keys and values, to compute those once.

        The new states are [batch, cached prefix + source, cache parts * width].
        """
        projections = []
        for layer in self._layers:
            attention = layer.encoder_attn
            projections += [attention.projections.key, attention.projections.value]
        projected = Memory(self._kernels.linear(memory.states, *projections), memory.real)
        if not self._cached_prefix:
            return projected
        prefix_states = self._decode_prefix(projected)
        return Memory(torch.cat([prefix_states, projected.states], dim=1), memory.real)

    def _decode_prefix(self, memory: Memory) -> Tensor:
        """Return the prefix's keys and values: [batch, cached prefix, cache parts * width]."""
        zero_column = torch.zeros_like(memory.real[:, :1], dtype=torch.long)
        tokens = torch.cat([zero_column + token for token in self._cached_prefix], dim=1)
        places = torch.arange(-len(self._cached_prefix), 0, device=tokens.device)
        cache = KVCache(places[None])
        self._run_layers(tokens, memory, cache)
        return torch.cat(cache.present, dim=2)

    def split_cache(self, joined: Tensor) -> list[Tensor]:
        """Cut [batch, time, cache parts * width] into each layer's keys and values."""
        return list(joined.split([self.width] * self.cache_parts, dim=2))

    def __call__(self, tokens: Tensor, memory: Memory | None, cache: KVCache) -> Tensor:
        """Decode [batch, new] tokens at the cache's places into [batch, new, width] features.

        `memory` is from `project_memory`. A language model has none.
        """
        if self._start_token is not None:
            tokens = torch.where(cache.places == 0, self._start_token, tokens)
        if self._cached_prefix and memory is not None:
            prefix_length = len(self._cached_prefix)
            cache.prefix = self.split_cache(memory.states[:, :prefix_length])
            memory = Memory(memory.states[:, prefix_length:], memory.real)
        return self._run_layers(tokens, memory, cache)

    def _embed(self, tokens: Tensor, places: Tensor) -> Tensor:
        module = self.module
        x = module.embed_scale * module.embed_tokens(tokens)
        x = apply_optional(module.quant_noise, x)
        x = apply_optional(module.project_in_dim, x)
        if module.embed_positions is not None:
            positions = places.clamp(max=self._last_place) + self._position_offset
            x = x + embed_positions(module, positions)
        return apply_optional(module.layernorm_embedding, x)

    def _run_layers(self, tokens: Tensor, memory: Memory | None, cache: KVCache) -> Tensor:
        x = self._embed(tokens, cache.places)
        self_mask = self._kernels.mask(cache.causal_mask()[:, None], tokens)
        source_parts = None
        source_mask = None
        if memory is not None:
            source_parts = self.split_cache(memory.states)
            source_mask = self._kernels.mask(memory.real[:, None, None], tokens)

        for number, layer in enumerate(self._layers):
            keys_and_values = None
            if source_parts is not None:
                keys_and_values = source_parts[2 * number : 2 * number + 2]
            x = layer(x, keys_and_values, source_mask, cache, self_attn_padding_mask=self_mask)[0]
        x = apply_optional(self.module.layer_norm, x)
        return apply_optional(self.module.project_out_dim, x)
