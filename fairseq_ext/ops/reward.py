"""The fine-tuning reward of Gu et al. (2018), fused with the student's output layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

CHUNK_ROWS = 256


def expected_score(
    features: Tensor, weight: Tensor, scores: Callable[[slice], Tensor]
) -> tuple[Tensor, Tensor]:
    """The mean of `scores` under softmax(features @ weight.T), in chunks of rows.

    Args:
        features: [rows, width]
        weight: [vocabulary, width]
        scores: gives the finite [rows, vocabulary] scores of some rows; they get no gradient.

    Returns:
        The sum over rows, which carries the gradient, and each row's own value, which does not.
    """
    return _ExpectedScore.apply(features, weight, scores, torch.is_grad_enabled())


def reinforce(advantages: Tensor, log_probs: Tensor) -> Tensor:
    """The sum of [batch] advantages, whose gradient is that of advantage * log-probability."""
    return (advantages.detach() * (1 + log_probs - log_probs.detach())).sum()


class _ExpectedScore(torch.autograd.Function):
    """Takes both gradients during the forward pass, while a chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, scores: Callable[[slice], Tensor], train: bool
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(weight.dtype, torch.float32)
        values = features.new_empty(len(features), dtype=wide)
        if train:
            feature_gradient = torch.empty_like(features, dtype=wide)
            weight_gradient = torch.zeros_like(weight, dtype=wide)
            ctx.save_for_backward(feature_gradient, weight_gradient)
        for start in range(0, len(features), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            probabilities = (features[rows] @ weight.T).softmax(dim=1, dtype=wide)
            terms = probabilities * scores(rows)  # [rows, vocabulary]
            values[rows] = terms.sum(dim=1)
            if train:
                gradient = terms.addcmul_(probabilities, values[rows, None], value=-1)
                gradient = gradient.to(weight.dtype)
                feature_gradient[rows] = gradient @ weight
                weight_gradient += gradient.T @ features[rows]
        ctx.mark_non_differentiable(values)
        return values.sum(), values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        feature_gradient, weight_gradient = ctx.saved_tensors
        return feature_gradient * scale, weight_gradient * scale, None, None
