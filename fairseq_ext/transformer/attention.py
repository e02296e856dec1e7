"""The KV cache of fairseq's layers, and the attention that uses it.

fairseq's own cache takes one token at a time, even of a prompt, and is copied at every step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from fairseq.modules import MultiheadAttention
from torch import Tensor, nn

from fairseq_ext.transformer.kernels import Kernels

_NEVER = 2**30


@dataclass
class KVCache:
    """For one call of a decoder, on tokens at [batch or 1, new] consecutive `places`.

    `past` has each layer's keys and then its values, all [batch, cached, width]. They count up to a
    row's first place, and the rest must be finite. The new ones are kept in `present`. With
    `in_place` they are also written into `past`, and all rows share their places. Without it
    nothing is changed, as an ONNX graph requires. `lead` is like `past`, for positions that come
    before place 0.
    """

    places: Tensor
    past: Sequence[Tensor] = ()
    in_place: bool = False
    present: list[Tensor] = field(default_factory=list)
    lead: Sequence[Tensor] = ()

    def extend(self, new: Tensor) -> Tensor:
        """From the next layer's [batch, new, width] keys or values to all that it attends to."""
        part = len(self.present)
        seen = new
        self.present.append(new)
        if self.past and self.in_place:
            seen = self.past[part].index_copy_(1, self.places[0], new.to(self.past[part].dtype))
        elif self.past:
            seen = torch.cat([self.past[part], new], dim=1)
        return torch.cat([self.lead[part], seen], dim=1) if self.lead else seen

    def visible(self) -> Tensor:
        """[batch or 1, new, keys]: which of the results of `extend` each new token may see."""
        keys = places = self.places
        if self.past:
            keys = torch.arange(self.past[0].size(1), device=places.device)[None]
        if self.past and not self.in_place:
            keys = torch.cat([torch.where(keys < places[:, :1], keys, _NEVER), places], dim=1)
        if self.lead:
            keys = nn.functional.pad(keys, (self.lead[0].size(1), 0))
        return keys[:, None] <= places[..., None]


class Attention(nn.Module):
    """Takes the place of a stock layer's attention. States are [batch, time, width].

    The layer hands on its masks, `encoder_out` and `incremental_state` as they came. Here those are
    from `Kernels.mask`, the source's keys and values, and a `KVCache`.
    """

    def __init__(self, stock: MultiheadAttention, kernels: Kernels) -> None:
        super().__init__()
        self.projections = stock.q_proj, stock.k_proj, stock.v_proj, stock.out_proj
        self._heads = stock.num_heads
        self._kernels = kernels

    @staticmethod
    def suits(stock: MultiheadAttention) -> bool:
        is_plain = type(stock) is MultiheadAttention and type(stock.q_proj) is nn.Linear
        return is_plain and stock.bias_k is None and not stock.add_zero_attn

    def _get_input_buffer(self, _: object) -> None:
        """A stock layer asks for fairseq's cache."""

    def forward(
        self,
        query: Tensor,
        key: Tensor | list[Tensor],
        key_padding_mask: Tensor,
        incremental_state: KVCache | None = None,
        **_: object,
    ) -> tuple[Tensor, None]:
        kernels, (*inputs, output) = self._kernels, self.projections
        if isinstance(key, list):
            query = kernels.linear(query, inputs[0])
            pair = key
        else:
            query, *pair = kernels.linears(query, *inputs)
            if incremental_state is not None:
                pair = [incremental_state.extend(part) for part in pair]
        mixed = kernels.attend(query, pair[0], pair[1], key_padding_mask, self._heads, 0.0)
        return kernels.linear(mixed, output), None
