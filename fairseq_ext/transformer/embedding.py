"""A stock Transformer's embeddings, without the calls that would make the host wait for a GPU."""

import torch
from fairseq import utils
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules import AdaptiveInput, SinusoidalPositionalEmbedding
from torch import Tensor, nn


def embed(encoder: TransformerEncoderBase, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """A stock encoder's input to its first layer, and the bare embeddings: [batch, time, width]."""
    x = embeddings = encoder.embed_scale * encoder.embed_tokens(tokens)
    if encoder.embed_positions is not None:
        x = x + embed_places(encoder, utils.make_positions(tokens, encoder.padding_idx))
    x = encoder.dropout_module(maybe(encoder.layernorm_embedding, x))
    return maybe(encoder.quant_noise, x), embeddings


def embed_places(side: TransformerEncoderBase | TransformerDecoderBase, places: Tensor) -> Tensor:
    """A stock encoder's or decoder's encodings of positions, which start after padding's index."""
    positions = side.embed_positions
    if not isinstance(positions, SinusoidalPositionalEmbedding):
        return nn.functional.embedding(places, positions.weight, positions.padding_idx)
    table = positions.weights
    weight = next(side.parameters())
    if (table.device, table.dtype) != (weight.device, weight.dtype):
        table = positions.weights = table.to(weight)  # fairseq 0.12.2 does not move it.
    return nn.functional.embedding(places, table)


def maybe(module: nn.Module | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)


class AllClusters(nn.Module):
    """Adaptive input that looks each token up in every cluster, in place of sorting them."""

    def __init__(self, stock: AdaptiveInput) -> None:
        super().__init__()
        self.clusters = stock.embeddings
        self._ends = stock.cutoff

    def forward(self, tokens: Tensor) -> Tensor:
        x = None
        for cluster, start, end in zip(self.clusters, [0, *self._ends], self._ends, strict=False):
            found = cluster(tokens.clamp(start, end - 1) - start)
            x = found if x is None else torch.where(tokens[..., None] >= start, found, x)
        assert x is not None
        return x
