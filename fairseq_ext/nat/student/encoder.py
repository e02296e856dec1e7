"""The student's encoder."""

from typing import NamedTuple

from fairseq.distributed import fsdp_wrap
from fairseq.models.transformer import (
    TransformerConfig,
    TransformerEncoderBase,
)
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from torch import Tensor, nn

from fairseq_ext.nat.student.layer import EncoderLayer
from fairseq_ext.transformer.embedding import embed
from fairseq_ext.transformer.kernels import PLAIN, Kernels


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
        real, (x, embeddings) = tokens != self.padding_idx, embed(self, tokens)
        mask = kernels.mask(real[:, None, None], real)
        for layer in self.layers:
            x = layer(x, mask, kernels)
        states = x if self.layer_norm is None else self.layer_norm(x)
        return Encoded(states, embeddings, real, tokens)
