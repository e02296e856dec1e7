"""How a teacher reads sources and translations, for `TeacherStages`.

Both readers have the same two calls. `read` turns [sentences, source] tokens into a memory
[sentences, source, any]. `features` takes a row of those for each of [batch, target] outputs, and
gives the states [batch, new, width] that predict their tokens at [batch, new] consecutive places.
It also gives the parts of `present` [batch, new, any], which a KV cache is to keep of those places.
`past` [batch, cached, any] is what that has kept so far; it counts up to a row's first place.
"""

from dataclasses import dataclass, field
from functools import partial

import torch
from fairseq.models.transformer import (
    TransformerDecoderBase,
    TransformerEncoderBase,
    TransformerModelBase,
)
from fairseq.modules import MultiheadAttention
from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import Tensor, nn

from fairseq_ext.nat.student.encoder import embed, embed_places
from fairseq_ext.nat.student.kernels import Kernels
from fairseq_ext.nat.teacher import read_outputs, read_sources
from fairseq_ext.runtime.engine import EOS, PAD
from fairseq_ext.transformer.direct import DirectDecoder, DirectEncoder
from fairseq_ext.transformer.weight_sharing import share_weights


class StockReader:
    """The teacher's own `forward`, which suits any teacher. Each call reads the whole output."""

    def __init__(self, teacher: TransformerModelBase) -> None:
        self._teacher = teacher

    def read(self, tokens: Tensor) -> Tensor:
        return read_sources(self._teacher, tokens)

    def features(
        self, tokens: Tensor, memory: Tensor, outputs: Tensor, places: Tensor, past: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        limit = self._teacher.max_decoder_positions()
        found = read_outputs(self._teacher, tokens, memory, outputs[:, :limit])
        rows = torch.arange(places.size(0), device=places.device)[:, None]
        return found[rows, places.clamp(max=limit - 1)], [memory[rows, 0 * places]]


@dataclass
class KVCache:
    """Of one call: each layer's keys, then its values. All are [batch, time, width]."""

    past: list[Tensor] | None
    present: list[Tensor] = field(default_factory=list)

    def extend(self, new: Tensor) -> Tensor:
        """Keep the next layer's keys or values, and return them after those of the past."""
        self.present.append(new)
        return new if self.past is None else torch.cat([self.past[len(self.present) - 1], new], 1)


class _Attention(nn.Module):
    """Takes the place of a stock layer's attention. States are [batch, time, width].

    The layer hands on its masks, `encoder_out` and `incremental_state` as they came. Here those are
    from `Kernels.mask`, the source's keys and values, and a `KVCache`.
    """

    def __init__(self, stock: MultiheadAttention, kernels: Kernels) -> None:
        super().__init__()
        self.stock, self._kernels = stock, kernels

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
        stock, kernels = self.stock, self._kernels
        if isinstance(key, list):
            query, pair = kernels.linear(query, stock.q_proj), key
        else:
            query, *pair = kernels.linears(query, stock.q_proj, stock.k_proj, stock.v_proj)
            if incremental_state is not None:
                pair = [incremental_state.extend(part) for part in pair]
        mixed = kernels.attend(query, pair[0], pair[1], key_padding_mask, stock.num_heads, 0.0)
        return kernels.linear(mixed, stock.out_proj), None


def _stand_in(kernels: Kernels, _: str, module: nn.Module) -> nn.Module | None:
    return _Attention(module, kernels) if isinstance(module, MultiheadAttention) else None


class CachedReader:
    """A plain Transformer's own layers, on an engine's kernels. It never makes the host wait.

    Its memory holds the source's keys and values for every layer, so they are computed once.
    """

    def __init__(self, teacher: TransformerModelBase, kernels: Kernels) -> None:
        self._encoder: TransformerEncoderBase = teacher.encoder
        self._decoder: TransformerDecoderBase = teacher.decoder
        self._kernels = kernels
        self._encoder_layers, self._decoder_layers = (
            [
                share_weights(layer, partial(_stand_in, kernels)).eval()
                for layer in side.layers.children()
            ]
            for side in (teacher.encoder, teacher.decoder)
        )
        for layer in self._encoder_layers:
            layer.can_use_fastpath = False

    @staticmethod
    def suits(teacher: TransformerModelBase) -> bool:
        forwards = TransformerEncoderLayerBase.forward, TransformerDecoderLayerBase.forward
        layers = *teacher.encoder.layers.children(), *teacher.decoder.layers.children()
        attentions = [m for m in teacher.modules() if isinstance(m, MultiheadAttention)]
        return (
            DirectEncoder.suits(teacher.encoder)
            and DirectDecoder.suits(teacher.decoder)
            and all(type(layer).forward in forwards for layer in layers)
            and all(layer.encoder_attn is not None for layer in teacher.decoder.layers.children())
            and all(type(a) is MultiheadAttention and a.bias_k is None for a in attentions)
            and all(type(a.q_proj) is nn.Linear and not a.add_zero_attn for a in attentions)
        )

    def read(self, tokens: Tensor) -> Tensor:
        real, (x, _) = tokens != PAD, embed(self._encoder, tokens, self._kernels)
        mask = self._kernels.mask(real[:, None, None], real)
        for layer in self._encoder_layers:
            x = layer(x, mask)
            x = x[0] if isinstance(x, tuple) else x
        x = _maybe(self._encoder.layer_norm, x)
        attentions = (layer.encoder_attn.stock for layer in self._decoder_layers)
        return self._kernels.linear(x, *(p for a in attentions for p in (a.k_proj, a.v_proj)))

    def features(
        self, tokens: Tensor, memory: Tensor, outputs: Tensor, places: Tensor, past: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        decoder, kernels, keys = self._decoder, self._kernels, places
        previous = torch.cat([torch.full_like(outputs[:, :1], EOS), outputs], 1).gather(1, places)
        x = decoder.embed_scale * decoder.embed_tokens(previous)
        x = _maybe(decoder.project_in_dim, _maybe(decoder.quant_noise, x))
        if decoder.embed_positions is not None:
            x = x + embed_places(decoder, places.clamp(max=decoder.max_positions() - 1) + PAD + 1)
        x = _maybe(decoder.layernorm_embedding, x)

        if past is not None:  # A stale entry gets a place after all others, and so is hidden.
            cached = torch.arange(past.size(1), device=places.device)
            keys = torch.cat([torch.where(cached < places[:, :1], cached, 2**30), places], dim=1)
        own = kernels.mask((keys[:, None] <= places[..., None])[:, None], places)
        source = kernels.mask((tokens != PAD)[:, None, None], places)
        cache, pairs = KVCache(None if past is None else self._split(past)), self._split(memory)
        for i, layer in enumerate(self._decoder_layers):
            x = layer(x, pairs[2 * i : 2 * i + 2], source, cache, self_attn_padding_mask=own)[0]
        return _maybe(decoder.project_out_dim, _maybe(decoder.layer_norm, x)), cache.present

    def _split(self, pairs: Tensor) -> list[Tensor]:
        return list(pairs.split([self._decoder.embed_dim] * 2 * len(self._decoder_layers), dim=2))


def _maybe(module: nn.Module | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)
