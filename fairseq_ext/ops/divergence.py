"""How far one distribution over tokens is from another."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_ext.ops.chunks import ChunkedLayer, saved_gradients

_CACHED_VALUES = 2**19  # So many logits stay in a CPU's cache through several passes.
_BYTES_A_WORD = 16  # Both sides' log-probabilities, and their copies in single precision.
_RULED_OUT = -1e30  # The logit of a token that is left out. -inf would give 0 * inf.


class Unprojected(NamedTuple):
    """Logits that are not yet multiplied out: `features @ weight.T`."""

    features: Tensor
    """[rows, width]"""
    weight: Tensor
    """[vocabulary, width]"""


def kl_divergence(reference: Tensor, logits: Tensor, left_out: Tensor) -> Tensor:
    """Return each row's KL(reference || model), in nats: [rows].

    Args:
        reference, logits: [rows, vocabulary] logits.
        left_out: [rows] a token that both distributions are renormalised without, or a negative
            number. Its logit gets no gradient.
    """
    reference_log_probs = _log_softmax_without(reference, left_out)
    log_probs = _log_softmax_without(logits, left_out)
    return (reference_log_probs.exp() * (reference_log_probs - log_probs)).sum(dim=1)


def _log_softmax_without(logits: Tensor, left_out: Tensor) -> Tensor:
    """Normalise [rows, vocabulary] logits without the [rows] tokens that are not negative."""
    column = left_out.clamp(min=0)[:, None]
    is_left_out = left_out[:, None] >= 0
    logits = logits.float()
    replacement = logits.gather(1, column).masked_fill(is_left_out, _RULED_OUT)
    return logits.scatter(1, column, replacement).log_softmax(dim=1)


def linear_kl_divergence(
    reference: Unprojected, features: Tensor, weight: Tensor, left_out: Tensor
) -> Tensor:
    """Sum `kl_divergence` over rows, in chunks. A row of zeros on both sides adds nothing.

    Args:
        features: [rows, width]
        weight: [vocabulary, width]
    """
    with_gradient = torch.is_grad_enabled()
    return _FromFeatures.apply(
        features, weight, reference.features, reference.weight, left_out, with_gradient
    )


class _FromFeatures(torch.autograd.Function):
    """Takes both gradients during the forward pass, while a chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        reference_features: Tensor,
        reference_weight: Tensor,
        left_out: Tensor,
        with_gradient: bool,
    ) -> Tensor:
        layer = ChunkedLayer(features, weight, with_gradient=with_gradient, largest=1)
        reference = ChunkedLayer(
            reference_features, reference_weight, with_gradient=False, largest=1
        )
        total = features.new_zeros((), dtype=torch.float32)
        words = layer.words
        with torch.autocast(features.device.type, enabled=False):
            for rows, logits in layer.chunks(_BYTES_A_WORD * words):
                reference_logits = reference.logits(rows)[:, :words]
                _add_divergence(
                    total, reference_logits, logits[:, :words], left_out[rows], layer.scale
                )
                if with_gradient:
                    layer.add_gradient(rows, logits)
        layer.save_gradients(ctx)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        feature_gradient, weight_gradient = saved_gradients(ctx, loss_gradient)
        return feature_gradient, weight_gradient, None, None, None, None


def _add_divergence(
    total: Tensor, reference: Tensor, logits: Tensor, left_out: Tensor, scale: float
) -> None:
    """Add a chunk's divergence to `total`, and write its gradient times `scale` over `logits`."""
    size = len(logits)
    if logits.is_cpu:
        size = max(_CACHED_VALUES // logits.size(1), 1)
    for start in range(0, len(logits), size):
        rows = slice(start, start + size)
        reference_log_probs = _log_softmax_without(reference[rows], left_out[rows])
        log_probs = _log_softmax_without(logits[rows], left_out[rows])
        reference_probs = reference_log_probs.exp()
        log_ratios = reference_log_probs.sub_(log_probs)
        total += log_ratios.mul_(reference_probs).sum()
        gradient = log_probs.exp_().sub_(reference_probs)
        logits[rows].copy_(gradient.mul_(scale))


def frequency_divergence(counts: Tensor, other: Tensor) -> float:
    """Return the Jensen-Shannon divergence of two [vocabulary] counts, in bits: 0 to 1."""
    shares = torch.stack([counts / counts.sum(), other / other.sum()]).double()
    entropy_of_mean = torch.special.entr(shares.mean(dim=0)).sum()
    mean_entropy = torch.special.entr(shares).sum(dim=1).mean()
    nats_a_bit = torch.tensor(2.0).log()
    return float((entropy_of_mean - mean_entropy) / nats_a_bit)
