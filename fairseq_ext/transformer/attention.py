"""The KV cache of fairseq's layers, and the attention that uses it.

fairseq's own cache takes one token at a time, even of a prompt, and is copied at every step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from fairseq.modules import MultiheadAttention
from torch import Tensor, nn

from fairseq_ext.transformer.kernels import Kernels

_NEVER_VISIBLE = 2**30  # A place that comes after every token's.


@dataclass
class KVCache:
    """The keys and values for one call of a decoder.

    `past`, `present` and `prefix` each hold the first layer's keys, then its values, then the next
    layer's keys, and so on.
    """

    places: Tensor
    """[batch or 1, new], the consecutive positions of the call's tokens."""
    past: Sequence[Tensor] = ()
    """Each [batch, cached, width]. They count up to a row's first place, and the rest must be
    finite."""
    in_place: bool = False
    """Whether the new keys and values are written into `past`. All rows then share their places.
    Otherwise nothing is changed, as an ONNX graph requires."""
    present: list[Tensor] = field(default_factory=list)
    """Each [batch, new, width]. The call leaves its new keys and values here."""
    prefix: Sequence[Tensor] = ()
    """Each [batch, prefix, width], of special tokens that come before place 0."""

    def extend(self, new: Tensor) -> Tensor:
        """Keep the next [batch, new, width] keys or values, and return them with the older ones."""
        part = len(self.present)
        self.present.append(new)
        if not self.past:
            extended = new
        elif self.in_place:
            past = self.past[part]
            extended = past.index_copy_(1, self.places[0], new.to(past.dtype))
        else:
            extended = torch.cat([self.past[part], new], dim=1)
        if self.prefix:
            extended = torch.cat([self.prefix[part], extended], dim=1)
        return extended

    def causal_mask(self) -> Tensor:
        """Return [batch or 1, new, keys] booleans: which results of `extend` a token may see."""
        key_places = self._key_places()
        if self.prefix:  # It counts as place 0, which every token sees.
            key_places = nn.functional.pad(key_places, (self.prefix[0].size(1), 0))
        return key_places[:, None] <= self.places[..., None]

    def _key_places(self) -> Tensor:
        """Return the place of each past and new key: [batch or 1, keys]."""
        if not self.past:
            return self.places
        cached = torch.arange(self.past[0].size(1), device=self.places.device)[None]
        if self.in_place:
            return cached
        is_filled = cached < self.places[:, :1]
        past_places = torch.where(is_filled, cached, _NEVER_VISIBLE)
        return torch.cat([past_places, self.places], dim=1)


class Projections(NamedTuple):
    """An attention's linear layers. In a tuple they are no submodules, so `eval` leaves them."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear


class CachedAttention(nn.Module):
    """A stand-in for a stock layer's attention, which runs on `kernels` and a `KVCache`.

    The layer hands on its masks, `encoder_out` and `incremental_state` as they came. So this module
    can take other things under those names than fairseq's does.
    """

    def __init__(self, stock: MultiheadAttention, kernels: Kernels) -> None:
        super().__init__()
        self.projections = Projections(stock.q_proj, stock.k_proj, stock.v_proj, stock.out_proj)
        self._heads = stock.num_heads
        self._kernels = kernels

    @staticmethod
    def suits(stock: MultiheadAttention) -> bool:
        """Return whether this class computes what a stock attention does."""
        if type(stock) is not MultiheadAttention or type(stock.q_proj) is not nn.Linear:
            return False
        return stock.bias_k is None and not stock.add_zero_attn

    def _get_input_buffer(self, _: object) -> None:
        """Tell a stock layer, which asks for fairseq's cache, that there is none."""

    def forward(
        self,
        query: Tensor,
        key: Tensor | list[Tensor],
        key_padding_mask: Tensor,
        incremental_state: KVCache | None = None,
        **_: object,
    ) -> tuple[Tensor, None]:
        """Attend from [batch, time, width] states, and return the same shape and no weights.

        Args:
            key: for attention to the source, a list of its projected keys and values. A tensor
                means self-attention.
            key_padding_mask: from `Kernels.mask`.
        """
        kernels = self._kernels
        layers = self.projections
        if isinstance(key, list):
            queries = kernels.linear(query, layers.query)
            keys, values = key
        else:
            queries, keys, values = kernels.linears(query, layers.query, layers.key, layers.value)
            if incremental_state is not None:
                keys = incremental_state.extend(keys)
                values = incremental_state.extend(values)
        attended = kernels.attend(queries, keys, values, key_padding_mask, self._heads, 0.0)
        return kernels.linear(attended, layers.output), None
