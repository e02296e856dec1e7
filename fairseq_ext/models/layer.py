"""One layer of the one-pass decoder."""

from collections.abc import Callable
from typing import NamedTuple

from fairseq import utils
from fairseq.models.transformer import TransformerConfig
from fairseq.modules import FairseqDropout, LayerNorm
from torch import Tensor, nn

from fairseq_ext.models.attention import Attention, PositionalAttention


class LayerContext(NamedTuple):
    """What all layers of a pass share. The masks are true where attention is allowed."""

    positions: Tensor
    """[1, target, width]"""
    self_mask: Tensor
    """[batch, 1, target, target]"""
    output_mask: Tensor
    """[batch, 1, 1, target]"""
    memory: Tensor
    """[sentences, source, encoder width]"""
    memory_mask: Tensor
    """[batch, 1, 1, source]"""
    rows: Tensor | None
    """[batch] each row's sentence, where several rows decode the same one."""


class FertilityDecoderLayer(nn.Module):
    """Self-attention, positional attention, attention over the encoder, and feed-forward."""

    def __init__(self, cfg: TransformerConfig, positional: bool) -> None:
        super().__init__()
        width, heads = cfg.decoder.embed_dim, cfg.decoder.attention_heads
        memory, dropout = cfg.encoder.embed_dim, cfg.attention_dropout
        self.self_attn = Attention(width, heads, dropout=dropout)
        self.self_attn_layer_norm = LayerNorm(width)
        self.positional = positional
        if positional:
            self.positional_attn = PositionalAttention(width, heads, dropout=dropout)
            self.positional_attn_layer_norm = LayerNorm(width)
        self.encoder_attn = Attention(width, heads, kdim=memory, vdim=memory, dropout=dropout)
        self.encoder_attn_layer_norm = LayerNorm(width)
        self.fc1 = nn.Linear(width, cfg.decoder.ffn_embed_dim)
        self.fc2 = nn.Linear(cfg.decoder.ffn_embed_dim, width)
        self.final_layer_norm = LayerNorm(width)
        self.activation_fn = utils.get_activation_fn(str(cfg.activation_fn))
        self.dropout_module = FairseqDropout(cfg.dropout)
        self.activation_dropout_module = FairseqDropout(cfg.activation_dropout or cfg.relu_dropout)
        self.normalize_before = cfg.decoder.normalize_before

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        """[batch, target, width] -> the same."""
        positions, self_mask, output_mask, memory, memory_mask, rows = context
        x = self._block(x, self.self_attn_layer_norm, lambda h: self.self_attn(h, h, h, self_mask))
        if self.positional:
            x = self._block(
                x,
                self.positional_attn_layer_norm,
                lambda h: self.positional_attn(positions, positions, h, output_mask),
            )
        x = self._block(
            x,
            self.encoder_attn_layer_norm,
            lambda h: self.encoder_attn(h, memory, memory, memory_mask, rows),
        )
        return self._block(x, self.final_layer_norm, self._feed_forward)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation_dropout_module(self.activation_fn(self.fc1(x))))

    def _block(self, x: Tensor, norm: nn.Module, body: Callable[[Tensor], Tensor]) -> Tensor:
        if self.normalize_before:
            return x + self.dropout_module(body(norm(x)))
        return norm(x + self.dropout_module(body(x)))
