"""The student's encoder."""

from typing import NamedTuple

from fairseq import utils
from fairseq.distributed import fsdp_wrap
from fairseq.models.transformer import TransformerConfig, TransformerEncoderBase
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


class FertilityEncoder(TransformerEncoderBase):
    """The stock encoder, whose own `forward` reads values back to the host."""

    def build_encoder_layer(self, cfg: TransformerConfig) -> nn.Module:
        layer = EncoderLayer(cfg)
        if cfg.checkpoint_activations:
            return fsdp_wrap(checkpoint_wrapper(layer, cfg.offload_activations), min_num_params=0)
        return fsdp_wrap(layer, min_num_params=cfg.min_params_to_wrap)

    def forward(self, tokens: Tensor, kernels: Kernels = PLAIN) -> Encoded:
        """`tokens` is [sentences, source], padded on either side."""
        real = tokens != self.padding_idx
        x = embeddings = self.embed_scale * self.embed_tokens(tokens)
        if self.embed_positions is not None:
            x = x + self._positions(tokens)
        if self.layernorm_embedding is not None:
            x = self.layernorm_embedding(x)
        x = self.dropout_module(x)
        if self.quant_noise is not None:
            x = kernels.linear(x, self.quant_noise)
        mask = kernels.mask(real[:, None, None], real)
        for layer in self.layers:
            x = layer(x, mask, kernels)
        return Encoded(x if self.layer_norm is None else self.layer_norm(x), embeddings, real)

    def _positions(self, tokens: Tensor) -> Tensor:
        if not isinstance(self.embed_positions, SinusoidalPositionalEmbedding):
            return self.embed_positions(tokens)
        table = self.embed_positions.weights
        if table.device != tokens.device:  # fairseq 0.12.2 does not move it with the model.
            table = self.embed_positions.weights = table.to(tokens.device)
        table = table.to(self.embed_tokens.weight.dtype)
        return nn.functional.embedding(utils.make_positions(tokens, self.padding_idx), table)
