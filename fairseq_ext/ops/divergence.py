"""How far one distribution over tokens is from another."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_ext.ops.chunks import ChunkedLayer, saved_gradients

_CACHED_VALUES = 2**19  # So many logits stay in a CPU's cache through several passes.


def kl_divergence(reference: Tensor, logits: Tensor, left_out: Tensor) -> Tensor:
    """Each row's KL(reference || model), in nats: [rows].

    Args:
        reference, logits: [rows, vocabulary] logits.
        left_out: [rows] a token that both distributions are renormalised without, or a negative
            number. Its logit gets no gradient.
    """
    theirs, ours = (_log_probabilities(x, left_out) for x in (reference, logits))
    return (theirs.exp() * (theirs - ours)).sum(dim=1)


def _log_probabilities(logits: Tensor, left_out: Tensor) -> Tensor:
    place = left_out.clamp(min=0)[:, None]
    leaves = left_out[:, None] >= 0
    logits = logits.float()
    kept = logits.gather(1, place).masked_fill(leaves, -1e30)  # -inf would give 0 * inf.
    return logits.scatter(1, place, kept).log_softmax(dim=1)


def linear_kl_divergence(
    reference: tuple[Tensor, Tensor], features: Tensor, weight: Tensor, left_out: Tensor
) -> Tensor:
    """The sum of `kl_divergence`, in chunks. A row of zeros on both sides adds nothing.

    Args:
        reference: its features and weight.
        features: [rows, width]
        weight: [vocabulary, width]
    """
    return _FromFeatures.apply(features, weight, *reference, left_out, torch.is_grad_enabled())


class _FromFeatures(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        their_features: Tensor,
        their_weight: Tensor,
        left_out: Tensor,
        train: bool,
    ) -> Tensor:
        layer = ChunkedLayer(features, weight, train, largest=1)
        reference = ChunkedLayer(their_features, their_weight, False, largest=1)
        total = features.new_zeros((), dtype=torch.float32)
        words = layer.words
        with torch.autocast(features.device.type, enabled=False):
            for rows, logits in layer.chunks(16 * words):
                parts = reference.logits(rows)[:, :words], logits[:, :words], left_out[rows]
                step = max(_CACHED_VALUES // words, 1) if logits.is_cpu else len(logits)
                for given, own, token in zip(*(x.split(step) for x in parts), strict=True):
                    theirs, ours = (_log_probabilities(x, token) for x in (given, own))
                    wanted = theirs.exp()
                    total += theirs.sub_(ours).mul_(wanted).sum()
                    own.copy_(ours.exp_().sub_(wanted).mul_(layer.scale))
                if train:
                    layer.add_gradient(rows, logits)
        layer.save(ctx)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *saved_gradients(ctx, scale), *[None] * 4


def frequency_divergence(counts: Tensor, other: Tensor) -> float:
    """The Jensen-Shannon divergence of two [vocabulary] counts, in bits: 0 to 1."""
    shares = torch.stack([counts / counts.sum(), other / other.sum()]).double()
    entropy_of_mean = torch.special.entr(shares.mean(dim=0)).sum()
    mean_entropy = torch.special.entr(shares).sum(dim=1).mean()
    return float((entropy_of_mean - mean_entropy) / torch.tensor(2.0).log())
