"""Running a stock Transformer decoder step by step, on a preallocated cache."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from fairseq.models.transformer import TransformerDecoderBase
from fairseq.modules import MultiheadAttention
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.ops.products import packed_linear, suits_onednn
from fairseq_ext.training.modes import evaluating
from fairseq_ext.unlikelihood.output_layer import gives_features, logits

Memory = dict[str, list[Tensor]]
"""A stock encoder's output."""


class _CachedAttention(nn.Module):
    """Self-attention with the projections of a stock module, and a cache of its own.

    fairseq's own cache takes one token at a time, even of a prefix, and is copied at every step.
    """

    def __init__(self, stock: MultiheadAttention, capacity: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = stock.q_proj, stock.k_proj, stock.v_proj
        self.out_proj, self.num_heads = stock.out_proj, stock.num_heads
        self._capacity, self._used = capacity, 0
        self._cache = torch.empty(0)  # [2, batch, heads, capacity, head width]

    def _get_input_buffer(self, _: object) -> None:
        """A stock layer asks for fairseq's cache."""

    def forward(self, query: Tensor, **_: object) -> tuple[Tensor, None]:
        """[time, batch, width] -> the same. Only the first call may bring several positions."""
        start = self._used
        queries, keys, values = (
            project(query).unflatten(2, (self.num_heads, -1)).permute(1, 2, 0, 3)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )  # [batch, heads, time, head width]
        if start == 0:
            self._cache = keys.new_empty(2, *keys.shape[:2], self._capacity, keys.size(3))
        self._used += len(query)
        self._cache[0, :, :, start : self._used] = keys
        self._cache[1, :, :, start : self._used] = values
        keys, values = self._cache[:, :, :, : self._used]
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=start == 0)
        return self.out_proj(mixed.permute(2, 0, 1, 3).flatten(2)), None

    def select(self, rows: Tensor) -> None:
        kept = self._cache[:, rows, :, : self._used]
        if len(rows) != self._cache.size(1):
            self._cache = kept.new_empty(2, len(rows), *self._cache.shape[2:])
        self._cache[:, :, :, : self._used] = kept


class _PackedLinear(nn.Module):
    """With a few rows a step, laying the weight out for the product is most of its cost."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        cast = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if cast else torch.float32
        self._product = packed_linear(layer.weight, layer.bias, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


def _for_stepping(module: nn.Module, capacity: int) -> nn.Module:
    """A second module on the same weights, with caches. The first is left as it is."""
    if type(module) is nn.Linear and suits_onednn(module.weight):
        return _PackedLinear(module)
    twin = copy.copy(module)
    vars(twin).pop("forward", None)  # That of --checkpoint-activations would call the first.
    twin._modules = {
        name: None if child is None else _for_stepping(child, capacity)
        for name, child in module._modules.items()
    }
    if isinstance(getattr(twin, "self_attn", None), MultiheadAttention):
        twin.self_attn = _CachedAttention(twin.self_attn, capacity)
    return twin


class Stepper:
    def __init__(
        self, decoder: TransformerDecoderBase, capacity: int, memory: Memory | None
    ) -> None:
        self._decoder: TransformerDecoderBase = _for_stepping(decoder, capacity)
        self._attentions = [m for m in self._decoder.modules() if isinstance(m, _CachedAttention)]
        self._memory = memory
        self._state: dict[str, dict[str, Tensor | None]] | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        """The next token's logits: [batch, time] -> [batch, vocabulary].

        The first call brings the whole prefix, and each later one the same rows, a token longer.
        """
        features, _ = self._decoder.extract_features(tokens, self._memory, self._state)
        if self._state is None:
            self._state = {}
        return logits(self._decoder, features[:, -1]).float()

    def select(self, rows: Tensor) -> None:
        """Go on with these rows of a language model's batch, as beam search does."""
        for attention in self._attentions:
            attention.select(rows)


@contextmanager
def stepping(
    decoder: TransformerDecoderBase, capacity: int, memory: Memory | None = None
) -> Iterator[Stepper]:
    """Step through up to `capacity` input positions, without gradients or dropout."""
    if not gives_features(decoder) or decoder.cross_self_attention:
        raise InputError(
            "continuing text needs a stock Transformer decoder, without --cross-self-attention"
        )
    limit = getattr(decoder.embed_positions, "max_positions", capacity)
    if capacity > limit:
        raise InputError(
            f"prefix and continuation need {capacity} positions, but the model has {limit}; "
            "shorten them"
        )
    with evaluating(decoder):
        yield Stepper(decoder, capacity, memory)
