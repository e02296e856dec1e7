"""The one-pass decoder."""

from typing import NamedTuple

import torch
from fairseq.data import Dictionary
from fairseq.models import FairseqDecoder
from fairseq.models.transformer import TransformerConfig
from fairseq.modules import FairseqDropout, LayerNorm, SinusoidalPositionalEmbedding
from torch import Tensor, nn

from fairseq_ext.models.layer import FertilityDecoderLayer, LayerContext
from fairseq_ext.ops.fertility import copy_positions


class Encoded(NamedTuple):
    """What the decoder needs of a batch of sources."""

    states: Tensor
    """[sentences, source, encoder width]"""
    embeddings: Tensor
    """[sentences, source, encoder width], without positions"""
    real: Tensor
    """[sentences, source], false at padding"""


class FertilityDecoder(FairseqDecoder):
    """Reads copies of the source embeddings, and writes every output position at once."""

    def __init__(
        self, cfg: TransformerConfig, dictionary: Dictionary, embed_tokens: nn.Embedding
    ) -> None:
        super().__init__(dictionary)
        width, source_width = cfg.decoder.embed_dim, cfg.encoder.embed_dim
        self.max_target_positions = cfg.max_target_positions
        self.project_in_dim = (
            nn.Identity() if source_width == width else nn.Linear(source_width, width, bias=False)
        )
        self.dropout_module = FairseqDropout(cfg.dropout)
        self.layers = nn.ModuleList(FertilityDecoderLayer(cfg) for _ in range(cfg.decoder.layers))
        self.layer_norm = LayerNorm(width) if cfg.decoder.normalize_before else nn.Identity()
        # No target token is ever read, so the target embeddings serve only as the output layer.
        self.output_projection = nn.Linear(width, len(dictionary), bias=False)
        self.output_projection.weight = embed_tokens.weight
        positions = SinusoidalPositionalEmbedding.get_embedding(self.max_target_positions, width)
        self.register_buffer("positions", positions, persistent=False)

    def forward(
        self, encoded: Encoded, fertilities: Tensor, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """
        Args:
            fertilities: [batch, source], 0 at padding.
            rows: [batch] each row's sentence in `encoded`, if they do not simply correspond.

        Returns:
            Features [batch, target, width], and [batch, target] booleans, false at the padding on
            their right.
        """
        width = max(int(fertilities.sum(dim=1).max()), 1)
        copied, real = copy_positions(fertilities, width)
        sentences = torch.arange(len(copied), device=copied.device) if rows is None else rows
        x = self.project_in_dim(encoded.embeddings[sentences[:, None], copied])
        x = self.dropout_module(x)

        # A position is hidden from itself, unless that would leave it nothing to attend to.
        itself = torch.eye(width, dtype=torch.bool, device=x.device)
        visible = real | itself[0]  # Even a row of no copies needs one key.
        alone = visible.sum(dim=1) == 1
        context = LayerContext(
            positions=self.positions[None, :width],
            self_mask=(visible[:, None] & (~itself | alone[:, None, None]))[:, None],
            output_mask=visible[:, None, None],
            memory=encoded.states,
            memory_mask=encoded.real[sentences][:, None, None],
            rows=rows,
        )
        for layer in self.layers:
            x = layer(x, context)
        return self.layer_norm(x), real

    def output_layer(self, features: Tensor) -> Tensor:
        return self.output_projection(features)

    def max_positions(self) -> int:
        return self.max_target_positions
