"""The student's attention: fairseq's parameters, batch first, on the engine's kernels.

Each kind takes [batch, time, width] states, and returns the same shape.
`mask` comes from `Kernels.mask`.
"""

import torch
from fairseq.modules import MultiheadAttention, SinusoidalPositionalEmbedding
from torch import Tensor

from fairseq_ext.transformer.kernels import Kernels

_START_GAIN = 2.0


class _Attention(MultiheadAttention):
    def _mix(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, kernels: Kernels
    ) -> Tensor:
        dropout = self.dropout_module.p if self.training else 0.0
        mixed = kernels.attend(query, key, value, mask, self.num_heads, dropout)
        return kernels.linear(mixed, self.out_proj)


class SelfAttention(_Attention):
    def forward(self, x: Tensor, mask: Tensor, kernels: Kernels) -> Tensor:
        query, key, value = kernels.linears(x, self.q_proj, self.k_proj, self.v_proj)
        return self._mix(query, key, value, mask, kernels)


class SourceAttention(_Attention):
    def forward(
        self, x: Tensor, memory: Tensor, rows: Tensor | None, mask: Tensor, kernels: Kernels
    ) -> Tensor:
        """`memory` is [sentences, source, encoder width], and `rows` [batch] picks from it."""
        key, value = kernels.linears(memory, self.k_proj, self.v_proj, rows=rows)
        return self._mix(kernels.linear(x, self.q_proj), key, value, mask, kernels)


class PositionalAttention(_Attention):
    """Attention whose queries and keys are sinusoidal position encodings.

    Only this block can tell the copies of one source token apart. From a random start it attends
    almost evenly and learns that slowly; see `start_at_neighbours`.
    """

    def forward(
        self, x: Tensor, positions: Tensor, times: Tensor, mask: Tensor, kernels: Kernels
    ) -> Tensor:
        """`positions` is [at least time, width], and `times` [batch, time] counts from 0."""
        query, key = (
            kernels.table(positions, times, layer) for layer in (self.q_proj, self.k_proj)
        )
        return self._mix(query, key, kernels.linear(x, self.v_proj), mask, kernels)

    @torch.no_grad()
    def start_at_neighbours(self) -> None:
        """Let the heads look at the positions -1, +1, -2, +2 and so on."""
        half = self.embed_dim // 2
        count = self.head_dim // 2
        farthest = (self.num_heads + 1) // 2
        encodings = SinusoidalPositionalEmbedding.get_embedding(farthest + 1, self.embed_dim)
        frequency = torch.arange(count)
        sines = frequency
        cosines = half + frequency
        for projection in (self.q_proj, self.k_proj):
            projection.weight.zero_()
            projection.bias.zero_()
        for head in range(self.num_heads):
            # The keys pick the fastest waves. The queries turn them by the head's offset.
            offset = _START_GAIN * encodings[head // 2 + 1]
            sin = offset[sines] * (1 if head % 2 else -1)
            cos = offset[cosines]
            first = head * self.head_dim + frequency
            second = first + count
            self.k_proj.weight[first, sines] = self.k_proj.weight[second, cosines] = _START_GAIN
            self.q_proj.weight[first, sines] = self.q_proj.weight[second, cosines] = cos
            self.q_proj.weight[first, cosines] = sin
            self.q_proj.weight[second, sines] = -sin
