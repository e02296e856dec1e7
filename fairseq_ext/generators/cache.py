"""Running a stock Transformer decoder step by step, on a preallocated cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.models.modes import evaluating
from fairseq_ext.models.output_layer import gives_features, logits
from fairseq_ext.ops.products import packed_linear, suits_onednn


class _CachedAttention:
    """Stands in for the `forward` of a self-attention module, whose weights it uses.

    fairseq's own cache takes one token at a time, even of a prefix, and is copied at every step.
    """

    def __init__(self, module: Any, capacity: int) -> None:
        self._module, self._capacity, self._used = module, capacity, 0
        self._cache = torch.empty(0)  # [2, batch, heads, capacity, head width]

    def __call__(self, query: Tensor, **_: Any) -> tuple[Tensor, None]:
        """[time, batch, width] -> the same. Only the first call may bring several positions."""
        module, start = self._module, self._used
        queries, keys, values = (
            project(query).unflatten(2, (module.num_heads, -1)).permute(1, 2, 0, 3)
            for project in (module.q_proj, module.k_proj, module.v_proj)
        )  # [batch, heads, time, head width]
        if start == 0:
            self._cache = keys.new_empty(2, *keys.shape[:2], self._capacity, keys.size(3))
        self._used += len(query)
        self._cache[0, :, :, start : self._used] = keys
        self._cache[1, :, :, start : self._used] = values
        keys, values = self._cache[:, :, :, : self._used]
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=start == 0)
        return module.out_proj(mixed.permute(2, 0, 1, 3).flatten(2)), None

    def select(self, rows: Tensor) -> None:
        kept = self._cache[:, rows, :, : self._used]
        if len(rows) != self._cache.size(1):
            self._cache = kept.new_empty(2, len(rows), *self._cache.shape[2:])
        self._cache[:, :, :, : self._used] = kept


class Stepper:
    def __init__(self, decoder: Any, attentions: list[_CachedAttention], memory: Any) -> None:
        self._decoder, self._attentions, self._memory = decoder, attentions, memory
        self._state: dict[str, Any] | None = None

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
def stepping(decoder: Any, capacity: int, memory: Any = None) -> Iterator[Stepper]:
    """Step through up to `capacity` input positions, without gradients or dropout.

    `memory` is the encoder's output, if there is an encoder.
    """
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
    modules = [m.self_attn for m in decoder.modules() if isinstance(m, TransformerDecoderLayerBase)]
    attentions = [_CachedAttention(module, capacity) for module in modules]
    stand_ins: dict[Any, Any] = dict(zip(modules, attentions, strict=True))
    for module in decoder.modules():
        if type(module) is nn.Linear and suits_onednn(module.weight):
            stand_ins[module] = _packed(module)
    for module, forward in stand_ins.items():
        module.forward = forward
    try:
        with evaluating(decoder):
            yield Stepper(decoder, attentions, memory)
    finally:
        for module in stand_ins:
            del module.forward


def _packed(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    """With a few rows a step, laying the weight out for the product is most of its cost."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    run = packed_linear(layer.weight, layer.bias, dtype)
    return lambda x: run(x.to(dtype))
