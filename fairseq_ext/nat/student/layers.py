"""The layers of the student's encoder and decoder, and their three kinds of attention.

They have fairseq's parameters, but run on an engine's kernels, and with the batch first: states are
[batch, time, width]. Every mask comes from `Kernels.mask`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from fairseq import utils
from fairseq.models.transformer import TransformerConfig
from fairseq.modules import (
    FairseqDropout,
    LayerNorm,
    MultiheadAttention,
    SinusoidalPositionalEmbedding,
)
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from torch import Tensor, nn

from fairseq_ext.nat.student.settings import Variant
from fairseq_ext.transformer.kernels import Kernels

_NEIGHBOUR_GAIN = 2.0  # How sharply the positional attention starts out at the neighbours.


class _Attention(MultiheadAttention):
    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, kernels: Kernels
    ) -> Tensor:
        """Attend with projected queries, keys and values, and project the result."""
        dropout = self.dropout_module.p if self.training else 0.0
        attended = kernels.attend(query, key, value, mask, self.num_heads, dropout)
        return kernels.linear(attended, self.out_proj)


class SelfAttention(_Attention):
    def forward(self, x: Tensor, mask: Tensor, kernels: Kernels) -> Tensor:
        query, key, value = kernels.linears(x, self.q_proj, self.k_proj, self.v_proj)
        return self._attend(query, key, value, mask, kernels)


class SourceAttention(_Attention):
    def forward(
        self, x: Tensor, memory: Tensor, rows: Tensor | None, mask: Tensor, kernels: Kernels
    ) -> Tensor:
        """Attend to the encoder's states.

        `memory` is [sentences, source, encoder width], and `rows` [batch] picks from it.
        """
        key, value = kernels.linears(memory, self.k_proj, self.v_proj, rows=rows)
        query = kernels.linear(x, self.q_proj)
        return self._attend(query, key, value, mask, kernels)


class PositionalAttention(_Attention):
    """Attention whose queries and keys are sinusoidal position encodings.

    Only this block can tell the copies of one source token apart. From a random start it attends
    almost evenly and learns that slowly; see `start_at_neighbours`.
    """

    def forward(
        self, x: Tensor, positions: Tensor, times: Tensor, mask: Tensor, kernels: Kernels
    ) -> Tensor:
        """Mix the states by their positions alone.

        `positions` is [at least time, width], and each row of `times` [batch, time] counts from 0.
        """
        query = kernels.project_positions(positions, times, self.q_proj)
        key = kernels.project_positions(positions, times, self.k_proj)
        value = kernels.linear(x, self.v_proj)
        return self._attend(query, key, value, mask, kernels)

    @torch.no_grad()
    def start_at_neighbours(self) -> None:
        """Set the weights so that the heads look at the positions -1, +1, -2, +2 and so on.

        A head's keys pick the sines and cosines of the fastest waves from the encodings. Its
        queries pick the same, and rotate each pair by the angle of the head's offset.
        """
        farthest = (self.num_heads + 1) // 2
        encodings = SinusoidalPositionalEmbedding.get_embedding(farthest + 1, self.embed_dim)
        waves = torch.arange(self.head_dim // 2)
        sine_inputs = waves
        cosine_inputs = self.embed_dim // 2 + waves
        for projection in (self.q_proj, self.k_proj):
            projection.weight.zero_()
            projection.bias.zero_()

        for head in range(self.num_heads):
            distance = head // 2 + 1
            direction = -1 if head % 2 == 0 else 1
            rotation = _NEIGHBOUR_GAIN * encodings[distance]
            sin = direction * rotation[sine_inputs]
            cos = rotation[cosine_inputs]
            sine_outputs = head * self.head_dim + waves
            cosine_outputs = sine_outputs + len(waves)

            self.k_proj.weight[sine_outputs, sine_inputs] = _NEIGHBOUR_GAIN
            self.k_proj.weight[cosine_outputs, cosine_inputs] = _NEIGHBOUR_GAIN
            self.q_proj.weight[sine_outputs, sine_inputs] = cos
            self.q_proj.weight[sine_outputs, cosine_inputs] = sin
            self.q_proj.weight[cosine_outputs, sine_inputs] = -sin
            self.q_proj.weight[cosine_outputs, cosine_inputs] = cos


class _ResidualBlocks:
    """What both kinds of layer do around each block, and their feed-forward block."""

    fc1: nn.Linear
    fc2: nn.Linear
    final_layer_norm: nn.Module
    activation_fn: Callable[[Tensor], Tensor]
    dropout_module: FairseqDropout
    activation_dropout_module: FairseqDropout
    normalize_before: bool

    def _apply_dropout(self, x: Tensor, dropout: FairseqDropout) -> Tensor:
        if dropout.training or dropout.apply_during_inference:
            return dropout(x)
        return x

    def _pre_norm(self, x: Tensor, norm: nn.Module) -> Tensor:
        """Return a block's input: normalised, if this layer normalises before its blocks."""
        return norm(x) if self.normalize_before else x

    def _add_residual(self, x: Tensor, hidden: Tensor, norm: nn.Module) -> Tensor:
        """Add a block's output to `x`, and normalise if this layer does so after its blocks."""
        x = x + self._apply_dropout(hidden, self.dropout_module)
        return x if self.normalize_before else norm(x)

    def _feed_forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        hidden = self._pre_norm(x, self.final_layer_norm)
        hidden = self.activation_fn(kernels.linear(hidden, self.fc1))
        hidden = self._apply_dropout(hidden, self.activation_dropout_module)
        hidden = kernels.linear(hidden, self.fc2)
        return self._add_residual(x, hidden, self.final_layer_norm)


class EncoderLayer(_ResidualBlocks, TransformerEncoderLayerBase):
    """The stock layer, with its parameters and its results."""

    def build_self_attention(self, embed_dim: int, cfg: TransformerConfig) -> SelfAttention:
        return SelfAttention(embed_dim, cfg.encoder.attention_heads, dropout=cfg.attention_dropout)

    def forward(self, x: Tensor, mask: Tensor, kernels: Kernels) -> Tensor:
        hidden = self._pre_norm(x, self.self_attn_layer_norm)
        hidden = self.self_attn(hidden, mask, kernels)
        x = self._add_residual(x, hidden, self.self_attn_layer_norm)
        return self._feed_forward(x, kernels)

    def _apply_dropout(self, x: Tensor, dropout: FairseqDropout) -> Tensor:
        """Drop with time first, as the stock layer does, so that a seed drops the same values."""
        if not self.training or dropout.p == 0:
            return super()._apply_dropout(x, dropout)
        time_first = x.transpose(0, 1).contiguous()
        return dropout(time_first).transpose(0, 1)


class LayerContext(NamedTuple):
    """What all decoder layers of a pass share."""

    positions: Tensor
    """[longest target, width] encodings"""
    times: Tensor
    """[batch, target], each position's number"""
    memory: Tensor
    """[sentences, source, encoder width]"""
    rows: Tensor | None
    """[batch] each row's sentence, where several rows decode the same one."""
    self_mask: Tensor
    positional_mask: Tensor
    memory_mask: Tensor


class DecoderLayer(_ResidualBlocks, nn.Module):
    """Self-attention, positional attention, attention over the encoder, and feed-forward."""

    def __init__(self, cfg: TransformerConfig, variant: Variant) -> None:
        super().__init__()
        width = cfg.decoder.embed_dim
        heads = cfg.decoder.attention_heads
        source_width = cfg.encoder.embed_dim
        dropout = cfg.attention_dropout

        self.self_attn = SelfAttention(width, heads, dropout=dropout)
        self.self_attn_layer_norm = LayerNorm(width)

        self.has_positional_attention = not variant.no_positional_attention
        if self.has_positional_attention:
            self.positional_attn = PositionalAttention(width, heads, dropout=dropout)
            if not variant.random_positional_start:
                self.positional_attn.start_at_neighbours()
            self.positional_attn_layer_norm = LayerNorm(width)

        self.encoder_attn = SourceAttention(
            width, heads, kdim=source_width, vdim=source_width, dropout=dropout
        )
        self.encoder_attn_layer_norm = LayerNorm(width)

        self.fc1 = nn.Linear(width, cfg.decoder.ffn_embed_dim)
        self.fc2 = nn.Linear(cfg.decoder.ffn_embed_dim, width)
        self.final_layer_norm = LayerNorm(width)
        self.activation_fn = utils.get_activation_fn(str(cfg.activation_fn))
        self.dropout_module = FairseqDropout(cfg.dropout)
        self.activation_dropout_module = FairseqDropout(cfg.activation_dropout or cfg.relu_dropout)
        self.normalize_before = cfg.decoder.normalize_before

    def forward(self, x: Tensor, context: LayerContext, kernels: Kernels) -> Tensor:
        norm = self.self_attn_layer_norm
        hidden = self._pre_norm(x, norm)
        hidden = self.self_attn(hidden, context.self_mask, kernels)
        x = self._add_residual(x, hidden, norm)

        if self.has_positional_attention:
            norm = self.positional_attn_layer_norm
            hidden = self._pre_norm(x, norm)
            hidden = self.positional_attn(
                hidden, context.positions, context.times, context.positional_mask, kernels
            )
            x = self._add_residual(x, hidden, norm)

        norm = self.encoder_attn_layer_norm
        hidden = self._pre_norm(x, norm)
        hidden = self.encoder_attn(
            hidden, context.memory, context.rows, context.memory_mask, kernels
        )
        x = self._add_residual(x, hidden, norm)
        return self._feed_forward(x, kernels)
