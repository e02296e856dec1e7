"""A stock Transformer's embeddings, without the calls that would make the host wait for a GPU."""

import torch
from fairseq import utils
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules import AdaptiveInput, SinusoidalPositionalEmbedding
from torch import Tensor, nn


def apply_optional(module: nn.Module | None, x: Tensor) -> Tensor:
    """Apply a module that a stock Transformer has only with some flags."""
    return x if module is None else module(x)


def embed_source(encoder: TransformerEncoderBase, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Embed [batch, source] tokens as a stock encoder does.

    Returns:
        The input of its first layer, and the token embeddings alone: both [batch, source, width].
    """
    token_embeddings = encoder.embed_scale * encoder.embed_tokens(tokens)
    x = token_embeddings
    if encoder.embed_positions is not None:
        positions = utils.make_positions(tokens, encoder.padding_idx)
        x = x + embed_positions(encoder, positions)
    x = apply_optional(encoder.layernorm_embedding, x)
    x = encoder.dropout_module(x)
    x = apply_optional(encoder.quant_noise, x)
    return x, token_embeddings


def embed_positions(
    stack: TransformerEncoderBase | TransformerDecoderBase, positions: Tensor
) -> Tensor:
    """Look up a stock encoder's or decoder's encodings: [batch, time] -> [batch, time, width].

    As in fairseq, the first position is the one after padding's index.
    """
    module = stack.embed_positions
    if not isinstance(module, SinusoidalPositionalEmbedding):
        return nn.functional.embedding(positions, module.weight, module.padding_idx)
    weight = next(stack.parameters())
    table = module.weights
    if table.device != weight.device or table.dtype != weight.dtype:
        table = table.to(weight)  # fairseq 0.12.2 does not move it with the model.
        module.weights = table
    return nn.functional.embedding(positions, table)


class DenseAdaptiveInput(nn.Module):
    """Adaptive input that looks each token up in every cluster, in place of sorting the tokens."""

    def __init__(self, stock: AdaptiveInput) -> None:
        super().__init__()
        self.clusters = stock.embeddings
        self._cutoffs = stock.cutoff

    def forward(self, tokens: Tensor) -> Tensor:
        """Embed tokens: [batch, time] -> [batch, time, width]."""
        x = self._look_up(tokens, cluster=0, start=0)
        for cluster in range(1, len(self._cutoffs)):
            start = self._cutoffs[cluster - 1]
            embeddings = self._look_up(tokens, cluster, start)
            x = torch.where(tokens[..., None] >= start, embeddings, x)
        return x

    def _look_up(self, tokens: Tensor, cluster: int, start: int) -> Tensor:
        """Embed all tokens in the cluster that begins at `start`. Others get its nearest one's."""
        last = self._cutoffs[cluster] - 1
        return self.clusters[cluster](tokens.clamp(start, last) - start)
