"""The layers of the student's encoder and decoder."""

from collections.abc import Callable
from typing import NamedTuple

from fairseq import utils
from fairseq.models.transformer import TransformerConfig
from fairseq.modules import FairseqDropout, LayerNorm
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from torch import Tensor, nn

from fairseq_ext.nat.student.attention import PositionalAttention, SelfAttention, SourceAttention
from fairseq_ext.nat.student.variant import Variant
from fairseq_ext.transformer.kernels import Kernels


class _Blocks:
    """The residual blocks of both kinds of layer. States are [batch, time, width]."""

    fc1: nn.Linear
    fc2: nn.Linear
    final_layer_norm: nn.Module
    activation_fn: Callable[[Tensor], Tensor]
    dropout_module: FairseqDropout
    activation_dropout_module: FairseqDropout
    normalize_before: bool

    def _drop(self, x: Tensor, dropout: FairseqDropout) -> Tensor:
        return dropout(x) if dropout.training or dropout.apply_during_inference else x

    def _block(self, x: Tensor, norm: nn.Module, body: Callable[[Tensor], Tensor]) -> Tensor:
        if self.normalize_before:
            return x + self._drop(body(norm(x)), self.dropout_module)
        return norm(x + self._drop(body(x), self.dropout_module))

    def _feed_forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        def body(h: Tensor) -> Tensor:
            h = self.activation_fn(kernels.linear(h, self.fc1))
            return kernels.linear(self._drop(h, self.activation_dropout_module), self.fc2)

        return self._block(x, self.final_layer_norm, body)


class EncoderLayer(_Blocks, TransformerEncoderLayerBase):
    """The stock layer, with its parameters and its results."""

    def build_self_attention(self, embed_dim: int, cfg: TransformerConfig) -> SelfAttention:
        return SelfAttention(embed_dim, cfg.encoder.attention_heads, dropout=cfg.attention_dropout)

    def forward(self, x: Tensor, mask: Tensor, kernels: Kernels) -> Tensor:
        """[batch, source, width] -> the same."""
        x = self._block(x, self.self_attn_layer_norm, lambda h: self.self_attn(h, mask, kernels))
        return self._feed_forward(x, kernels)

    def _drop(self, x: Tensor, dropout: FairseqDropout) -> Tensor:
        """Time comes first in the stock layer. So it does here, for a seed to drop the same."""
        if not (self.training and dropout.p):
            return super()._drop(x, dropout)
        return dropout(x.transpose(0, 1).contiguous()).transpose(0, 1)


class LayerContext(NamedTuple):
    """What all decoder layers of a pass share. The masks are from `Kernels.mask`."""

    positions: Tensor
    """[longest target, width] encodings"""
    times: Tensor
    """[batch, target], each position's number"""
    memory: Tensor
    """[sentences, source, encoder width]"""
    rows: Tensor | None
    """[batch] each row's sentence, where several rows decode the same one."""
    self_mask: Tensor
    output_mask: Tensor
    memory_mask: Tensor


class DecoderLayer(_Blocks, nn.Module):
    """Self-attention, positional attention, attention over the encoder, and feed-forward."""

    def __init__(self, cfg: TransformerConfig, variant: Variant) -> None:
        super().__init__()
        width = cfg.decoder.embed_dim
        heads = cfg.decoder.attention_heads
        memory = cfg.encoder.embed_dim
        dropout = cfg.attention_dropout
        self.self_attn = SelfAttention(width, heads, dropout=dropout)
        self.self_attn_layer_norm = LayerNorm(width)
        self.positional = not variant.no_positional_attention
        if self.positional:
            self.positional_attn = PositionalAttention(width, heads, dropout=dropout)
            if not variant.random_positional_start:
                self.positional_attn.start_at_neighbours()
            self.positional_attn_layer_norm = LayerNorm(width)
        self.encoder_attn = SourceAttention(width, heads, kdim=memory, vdim=memory, dropout=dropout)
        self.encoder_attn_layer_norm = LayerNorm(width)
        self.fc1 = nn.Linear(width, cfg.decoder.ffn_embed_dim)
        self.fc2 = nn.Linear(cfg.decoder.ffn_embed_dim, width)
        self.final_layer_norm = LayerNorm(width)
        self.activation_fn = utils.get_activation_fn(str(cfg.activation_fn))
        self.dropout_module = FairseqDropout(cfg.dropout)
        self.activation_dropout_module = FairseqDropout(cfg.activation_dropout or cfg.relu_dropout)
        self.normalize_before = cfg.decoder.normalize_before

    def forward(self, x: Tensor, context: LayerContext, kernels: Kernels) -> Tensor:
        """[batch, target, width] -> the same."""
        positions, times, memory, rows, self_mask, output_mask, memory_mask = context
        x = self._block(
            x, self.self_attn_layer_norm, lambda h: self.self_attn(h, self_mask, kernels)
        )
        if self.positional:
            x = self._block(
                x,
                self.positional_attn_layer_norm,
                lambda h: self.positional_attn(h, positions, times, output_mask, kernels),
            )
        x = self._block(
            x,
            self.encoder_attn_layer_norm,
            lambda h: self.encoder_attn(h, memory, rows, memory_mask, kernels),
        )
        return self._feed_forward(x, kernels)
