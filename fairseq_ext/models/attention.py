"""The one-pass decoder's attention: fairseq's parameters, batch first, on torch's fused kernel."""

import torch
import torch.nn.functional as F
from fairseq.modules import MultiheadAttention, SinusoidalPositionalEmbedding
from torch import Tensor

_START_GAIN = 2.0


class Attention(MultiheadAttention):
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        """
        Args:
            query: [batch or 1, queries, width]
            key, value: [batch or 1, keys, width]
            allowed: [batch, 1, queries or 1, keys], true at least once for each query.
            rows: [batch] the row of `key` and `value` for each query row, where rows share them.

        Returns:
            [batch, queries, width]
        """
        key, value = self.k_proj(key), self.v_proj(value)
        if rows is not None:
            key, value = key[rows], value[rows]
        query, key, value = (
            x.unflatten(2, (self.num_heads, -1)).transpose(1, 2).expand(len(allowed), -1, -1, -1)
            for x in (self.q_proj(query), key, value)
        )  # [batch, heads, time, head width]
        dropout = self.dropout_module.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, allowed, dropout)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class PositionalAttention(Attention):
    """Attention whose queries and keys are sinusoidal position encodings.

    Only this block can tell the copies of one source token apart. From a random start it attends
    almost evenly and learns that slowly, so its heads start out looking at the neighbours
    -1, +1, -2, +2 and so on.
    """

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        half, count = self.embed_dim // 2, self.head_dim // 2
        farthest = (self.num_heads + 1) // 2
        encodings = SinusoidalPositionalEmbedding.get_embedding(farthest + 1, self.embed_dim)
        frequency = torch.arange(count)
        sines, cosines = frequency, half + frequency
        for projection in (self.q_proj, self.k_proj):
            projection.weight.zero_()
            projection.bias.zero_()
        for head in range(self.num_heads):
            # The keys pick the fastest waves. The queries turn them by the head's offset.
            offset = _START_GAIN * encodings[head // 2 + 1]
            sin, cos = offset[sines] * (1 if head % 2 else -1), offset[cosines]
            first = head * self.head_dim + frequency
            second = first + count
            self.k_proj.weight[first, sines] = self.k_proj.weight[second, cosines] = _START_GAIN
            self.q_proj.weight[first, sines] = self.q_proj.weight[second, cosines] = cos
            self.q_proj.weight[first, cosines], self.q_proj.weight[second, sines] = sin, -sin
