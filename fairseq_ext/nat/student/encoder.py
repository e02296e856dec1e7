"""The student's encoder."""

from typing import NamedTuple

from fairseq import utils
from fairseq.distributed import fsdp_wrap
from fairseq.models.transformer import (
    TransformerConfig,
    TransformerDecoderBase,
    TransformerEncoderBase,
)
from fairseq.modules import SinusoidalPositionalEmbedding
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from torch import Tensor, nn

from fairseq_ext.nat.student.kernels import PLAIN, Kernels
from fairseq_ext.nat.student.layer import EncoderLayer


class Encoded(NamedTuple):
    """What the decoder needs of a batch of sources."""

    states: Tensor
    """[sentences, source, encoder width]"""
    embeddings: Tensor
    """[sentences, source, encoder width], without positions"""
    real: Tensor
    """[sentences, source], false at padding"""
    tokens: Tensor
    """[sentences, source]"""


class FertilityEncoder(TransformerEncoderBase):
    """The stock encoder, whose own `forward` reads values back to the host."""

    def build_encoder_layer(self, cfg: TransformerConfig) -> nn.Module:
        layer = EncoderLayer(cfg)
        if cfg.checkpoint_activations:
            return fsdp_wrap(checkpoint_wrapper(layer, cfg.offload_activations), min_num_params=0)
        return fsdp_wrap(layer, min_num_params=cfg.min_params_to_wrap)

    def forward(self, tokens: Tensor, kernels: Kernels = PLAIN) -> Encoded:
        """`tokens` is [sentences, source], padded on either side."""
        real, (x, embeddings) = tokens != self.padding_idx, embed(self, tokens, kernels)
        mask = kernels.mask(real[:, None, None], real)
        for layer in self.layers:
            x = layer(x, mask, kernels)
        states = x if self.layer_norm is None else self.layer_norm(x)
        return Encoded(states, embeddings, real, tokens)


def embed(
    encoder: TransformerEncoderBase, tokens: Tensor, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    """A stock encoder's input to its first layer, and the bare embeddings: [batch, time, width]."""
    x = embeddings = encoder.embed_scale * encoder.embed_tokens(tokens)
    if encoder.embed_positions is not None:
        x = x + embed_places(encoder, utils.make_positions(tokens, encoder.padding_idx))
    if encoder.layernorm_embedding is not None:
        x = encoder.layernorm_embedding(x)
    x = encoder.dropout_module(x)
    return x if encoder.quant_noise is None else kernels.linear(x, encoder.quant_noise), embeddings


def embed_places(side: TransformerEncoderBase | TransformerDecoderBase, places: Tensor) -> Tensor:
    """A stock encoder's or decoder's encodings of positions, which start after padding's index."""
    positions = side.embed_positions
    if not isinstance(positions, SinusoidalPositionalEmbedding):
        return nn.functional.embedding(places, positions.weight, positions.padding_idx)
    if positions.weights.device != places.device:  # fairseq 0.12.2 does not move it with the model.
        positions.weights = positions.weights.to(places.device)
    return nn.functional.embedding(places, positions.weights.to(side.embed_tokens.weight.dtype))
