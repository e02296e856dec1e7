"""Running a stock Transformer decoder step by step, on a preallocated cache, on any device."""

from functools import partial

import torch
from fairseq.models.transformer import TransformerDecoderBase
from fairseq.modules import MultiheadAttention
from torch import Tensor, nn

from fairseq_ext.gpu.attention import attend
from fairseq_ext.ops.products import suits_onednn
from fairseq_ext.transformer.direct import Memory
from fairseq_ext.transformer.weight_sharing import PackedLinear, share_weights
from fairseq_ext.unlikelihood.output_layer import logits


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
        mixed = attend(queries, keys, values, is_causal=start == 0)
        return self.out_proj(mixed.permute(2, 0, 1, 3).flatten(2)), None

    def select(self, rows: Tensor) -> None:
        kept = self._cache[:, rows, :, : self._used]
        if len(rows) != self._cache.size(1):
            self._cache = kept.new_empty(2, len(rows), *self._cache.shape[2:])
        self._cache[:, :, :, : self._used] = kept


def _for_stepping(capacity: int, name: str, module: nn.Module) -> nn.Module | None:
    if type(module) is nn.Linear and suits_onednn(module.weight):
        return PackedLinear(module.weight, module.bias)
    if name == "self_attn" and isinstance(module, MultiheadAttention):
        return _CachedAttention(share_weights(module, partial(_for_stepping, capacity)), capacity)
    return None


class Stepper:
    """Takes up to `capacity` input positions. The caller turns gradients and dropout off."""

    def __init__(
        self, decoder: TransformerDecoderBase, capacity: int, memory: Memory | None
    ) -> None:
        self._decoder: TransformerDecoderBase = share_weights(
            decoder, partial(_for_stepping, capacity)
        )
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
        """Go on with these rows of the batch, as beam search does."""
        for attention in self._attentions:
            attention.select(rows)
        if self._memory is not None:
            self._state = {}  # The sources' keys and values are projected again.
            self._memory = {
                name: [part.index_select(axis, rows) for part in self._memory[name]]
                for name, axis in (("encoder_out", 1), ("encoder_padding_mask", 0))
            }
