"""The fine-tuning reward of Gu et al. (2018), fused with the student's output layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_ext.ops.chunks import ChunkedLayer, saved_gradients

# A gradient is at most a quarter of the range of its row's scores, which are log-probabilities.
_LARGEST_GRADIENT = 64
_BYTES_A_WORD = 20  # The probabilities, the scores and their products.


def expected_score(
    features: Tensor, weight: Tensor, scores: Callable[[slice], Tensor]
) -> tuple[Tensor, Tensor]:
    """Take the mean of `scores` under softmax(features @ weight.T), in chunks of rows.

    Args:
        features: [rows, width]
        weight: [vocabulary, width]
        scores: gives the finite [rows, vocabulary] scores of some rows; they get no gradient.

    Returns:
        The sum over rows, which carries the gradient, and each row's own value, which does not.
    """
    return _ExpectedScore.apply(features, weight, scores, torch.is_grad_enabled())


def reinforce(advantages: Tensor, log_probs: Tensor) -> Tensor:
    """Sum [batch] advantages, with the gradient of advantage * log-probability."""
    one_with_gradient = 1 + log_probs - log_probs.detach()
    return (advantages.detach() * one_with_gradient).sum()


class _ExpectedScore(torch.autograd.Function):
    """Takes both gradients during the forward pass, while a chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        scores: Callable[[slice], Tensor],
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        layer = ChunkedLayer(
            features, weight, with_gradient=with_gradient, largest=_LARGEST_GRADIENT
        )
        values = features.new_empty(len(features), dtype=layer.sum_dtype)
        for rows, chunk in layer.chunks(_BYTES_A_WORD * layer.words):
            logits = chunk[:, : layer.words]
            probabilities = logits.softmax(dim=1, dtype=layer.sum_dtype)
            terms = probabilities * scores(rows)  # [rows, vocabulary]
            values[rows] = terms.sum(dim=1)
            if with_gradient:
                # p * (score - the row's value)
                gradient = terms.addcmul_(probabilities, values[rows, None], value=-1)
                if layer.scale != 1:  # A lower loss scale could not cure an overflow here.
                    most = torch.finfo(logits.dtype).max
                    gradient.mul_(layer.scale).clamp_(-most, most)
                logits.copy_(gradient)
                with torch.autocast(features.device.type, enabled=False):
                    layer.add_gradient(rows, chunk)
        layer.save_gradients(ctx)
        ctx.mark_non_differentiable(values)
        return values.sum(), values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        feature_gradient, weight_gradient = saved_gradients(ctx, loss_gradient)
        return feature_gradient, weight_gradient, None, None
