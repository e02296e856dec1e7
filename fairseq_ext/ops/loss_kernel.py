"""The unlikelihood loss of a block of logits, with its gradient in closed form.

The gradient is the softmax times one number a row, plus a sparse term. So it is written over the
logits, and nothing else of the vocabulary's size is made.

log(1 - p) and p / (1 - p) are harmless while p <= 1/2, and only a row's likeliest candidate, its
"leader", can exceed that. The leader is therefore kept out of the softmax: its 1 - p is the sum of
all the others, and its gradient is written in a form whose large terms have already cancelled.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Weights(NamedTuple):
    alpha: float
    label_smoothing: float


class TorchPasses:
    """The two passes over [rows, vocabulary] logits, which they overwrite.

    The first is made at once. It finds `peak` and `others_sum`, the highest logit and the sum of
    exp(logit - peak) without the `leader` (negative: none), and the `mean`. All are [rows, 1].
    """

    def __init__(self, logits: Tensor, leader: Tensor, with_mean: bool) -> None:
        self.mean = logits.mean(dim=1, keepdim=True) if with_mean else None
        place = leader.clamp(min=0)
        logits.scatter_(1, place, logits.gather(1, place).masked_fill_(leader >= 0, -torch.inf))
        self.peak = logits.amax(dim=1, keepdim=True)
        self._others = logits.sub_(self.peak).exp_()
        self.others_sum = self._others.sum(dim=1, keepdim=True)

    def write_gradient(
        self, factor: Tensor, shift: Tensor | None, places: Tensor, additions: Tensor
    ) -> None:
        """Leave exp(logit - peak) * factor - shift, plus `additions` at `places`.

        Those two are [rows, width]. Only a row's last place may also come earlier in it.
        """
        gradient = self._others.mul_(factor).scatter_add_(1, places, additions)
        if shift is not None:
            gradient.sub_(shift)


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def loss_in_place(
    logits: Tensor,
    targets: Tensor,
    candidates: Tensor,
    weights: Weights,
    with_gradient: bool,
    passes: Any = TorchPasses,
) -> Tensor:
    """Sum the loss over rows, and overwrite `logits`: with its gradient, if `with_gradient`.

    Args:
        logits: [rows, vocabulary]; for `TorchPasses`, in single or double precision.
        targets: [rows], negative where a row has no likelihood term.
        candidates: [rows, width >= 1], distinct within a row, negative where unused.

    Returns:
        [3]: the loss, the negative log-likelihood, and the penalty before alpha.
    """
    alpha, smoothing = weights
    vocabulary = logits.size(1)
    spread = smoothing / max(vocabulary - 1, 1)
    has_target = (targets >= 0)[:, None]  # Every per-row value is [rows, 1].
    targets = targets.clamp(min=0)[:, None]
    unused = candidates < 0
    places = torch.cat([torch.where(unused, targets, candidates), targets], dim=1)

    listed = logits.gather(1, places).to(at_least_single(logits.dtype))
    candidate_logits, target_logit = listed[:, :-1].masked_fill(unused, -torch.inf), listed[:, -1:]
    slot = candidate_logits.argmax(dim=1, keepdim=True)
    leader_logit = candidate_logits.gather(1, slot)  # -inf in a row with no candidate
    candidate_logits.scatter_(1, slot, -torch.inf)

    dense = passes(logits, candidates.gather(1, slot), smoothing > 0)
    peak, others_sum = dense.peak, dense.others_sum
    leader_odds = (leader_logit - peak) - others_sum.log()  # log(p / (1 - p))
    leader_penalty = F.softplus(leader_odds, threshold=40)  # -log(1 - p)

    # log p(v) = (logit(v) - top) - log_sum. With both parts small, huge logits lose no digits.
    top = torch.maximum(peak, leader_logit)
    log_sum = torch.logaddexp(leader_logit - top, (peak - top) + others_sum.log())
    probabilities = candidate_logits.sub_(top).sub_(log_sum).exp_()  # [rows, width]

    nll = torch.where(has_target, log_sum - (target_logit - top), 0).sum()
    penalty = leader_penalty.sum() - torch.log1p(-probabilities).sum()
    likelihood = nll
    if smoothing:
        uniform_nll = torch.where(has_target, log_sum - (dense.mean - top), 0).sum()
        likelihood = (1 - smoothing - spread) * nll + spread * vocabulary * uniform_nll

    if with_gradient:
        likelihood_weight = has_target.to(listed.dtype)
        odds = probabilities.div_(1 - probabilities).mul_(alpha)
        scale = likelihood_weight - odds.sum(dim=1, keepdim=True)
        p_leader, p_others = torch.sigmoid(leader_odds), torch.sigmoid(-leader_odds)
        odds.scatter_(1, slot, p_leader * (scale + alpha))
        dense.write_gradient(
            (p_others * scale - alpha * p_leader) / others_sum,
            likelihood_weight * spread if smoothing else None,
            places,
            torch.cat([odds, likelihood_weight * (smoothing + spread - 1)], dim=1),
        )
    return torch.stack([likelihood + alpha * penalty, nll, penalty])
