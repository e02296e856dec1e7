"""The one-pass decoder."""

from typing import NamedTuple

import torch
from fairseq.data import Dictionary
from fairseq.models import FairseqDecoder
from fairseq.models.transformer import TransformerConfig
from fairseq.modules import FairseqDropout, LayerNorm, SinusoidalPositionalEmbedding
from torch import Tensor, nn

from fairseq_ext.models.layer import FertilityDecoderLayer, LayerContext
from fairseq_ext.models.rich_inputs import RichInputs
from fairseq_ext.models.variant import Variant
from fairseq_ext.ops.fertility import copy_positions, uniform_fertilities
from fairseq_ext.ops.padding import unflatten
from fairseq_ext.ops.reward import CHUNK_ROWS
from fairseq_ext.ops.stretching import spare_copies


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
        self,
        cfg: TransformerConfig,
        dictionary: Dictionary,
        embed_tokens: nn.Embedding,
        variant: Variant,
    ) -> None:
        super().__init__(dictionary)
        width, source_width = cfg.decoder.embed_dim, cfg.encoder.embed_dim
        self.max_target_positions = cfg.max_target_positions
        self.project_in_dim = (
            nn.Identity() if source_width == width else nn.Linear(source_width, width, bias=False)
        )
        self.dropout_module = FairseqDropout(cfg.dropout)
        self.variant = variant
        self.embed_scale = 1.0 if cfg.no_scale_embedding else width**0.5
        self.rich_inputs = RichInputs(source_width, width) if variant.rich_inputs else None
        self.layers = nn.ModuleList(
            FertilityDecoderLayer(cfg, not variant.no_positional_attention)
            for _ in range(cfg.decoder.layers)
        )
        self.layer_norm = LayerNorm(width) if cfg.decoder.normalize_before else nn.Identity()
        # Only glancing reads target tokens, so the target embeddings are just the output layer.
        self.output_projection = nn.Linear(width, len(dictionary), bias=False)
        self.output_projection.weight = embed_tokens.weight
        positions = SinusoidalPositionalEmbedding.get_embedding(self.max_target_positions, width)
        self.register_buffer("positions", positions, persistent=False)

    def forward(
        self,
        encoded: Encoded,
        fertilities: Tensor,
        rows: Tensor | None = None,
        revealed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """
        Args:
            fertilities: [batch, source], 0 at padding; they have been through `copies`.
            rows: [batch] each row's sentence in `encoded`, if they do not simply correspond.
            revealed: [batch, target] tokens to read in place of the copies, negative where none.

        Returns:
            Features [batch, target, width], and [batch, target] booleans, false at the padding on
            their right.
        """
        width = max(int(fertilities.sum(dim=1).max()), 1)
        sentences = (
            torch.arange(len(fertilities), device=fertilities.device) if rows is None else rows
        )
        copied, real = copy_positions(fertilities, width)
        x = self.project_in_dim(encoded.embeddings[sentences[:, None], copied])
        if revealed is not None:
            shown = self.embed_scale * self.output_projection.weight[revealed.clamp(min=0)]
            x = torch.where(revealed[..., None] >= 0, shown, x)
        if self.rich_inputs is not None:
            states = encoded.states[sentences[:, None], copied]
            x = x + self.rich_inputs(states, fertilities, copied) + self.positions[:width]
        x = self.dropout_module(x)

        # A position is hidden from itself, unless that would leave it nothing to attend to.
        itself = torch.eye(width, dtype=torch.bool, device=x.device)
        visible = real | itself[0]  # Even a row of no copies needs one key.
        alone = (visible.sum(dim=1) == 1) | self.variant.no_self_mask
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

    def copies(self, fertilities: Tensor, real: Tensor, limit: int, extra: float = 0.0) -> Tensor:
        """How often each token is really copied, for at most `limit` outputs: all [..., source].

        Each word gets `extra` spare copies beyond those of training.
        """
        if spare := self.variant.spare_copies + extra:
            fertilities = spare_copies(fertilities, real, spare, limit)
        return uniform_fertilities(fertilities, real) if self.variant.uniform_copy else fertilities

    @torch.no_grad()
    def best_tokens(
        self, features: Tensor, real: Tensor, unkpen: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The output for the result of `forward`, and its log-probabilities: both [batch, target].

        End-of-sentence comes last and only there; padding and beginning-of-sentence never do.
        """
        symbols, tokens, scores = self.dictionary, [], []
        pad, eos = symbols.pad(), symbols.eos()
        is_last = (real.cumsum(dim=1) == real.sum(dim=1, keepdim=True))[real]
        # Indexing by the mask would wake torch's threads, even for one sentence.
        features = features.flatten(0, 1).index_select(0, real.flatten().nonzero()[:, 0])
        for rows, last in zip(features.split(CHUNK_ROWS), is_last.split(CHUNK_ROWS), strict=True):
            log_probs = self.log_probs(rows)
            end = log_probs[:, eos].clone()
            for symbol in (pad, eos, symbols.bos()):
                log_probs[:, symbol] = -torch.inf
            log_probs[:, symbols.unk()] -= unkpen
            best = _row_argmax(log_probs)
            scores.append(torch.where(last, end, log_probs.gather(1, best[:, None])[:, 0]))
            tokens.append(best.masked_fill_(last, eos))
        return unflatten(torch.cat(tokens), real, pad), unflatten(torch.cat(scores), real, 0)

    def output_layer(self, features: Tensor) -> Tensor:
        return self.output_projection(features)

    def log_probs(self, features: Tensor) -> Tensor:
        """[rows, width] -> [rows, vocabulary], in single precision."""
        return self.output_layer(features).log_softmax(-1, dtype=torch.float32)

    def max_positions(self) -> int:
        return self.max_target_positions


def _row_argmax(values: Tensor) -> Tensor:
    """[rows, columns] -> [rows]. On a CPU, numpy's is vectorised and torch's is not."""
    return torch.from_numpy(values.numpy().argmax(1)) if values.is_cpu else values.argmax(1)
