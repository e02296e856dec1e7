"""The unlikelihood loss of a block of logits, with its gradient in closed form.

The gradient is the softmax times one number a row, plus a sparse term. So it is written over the
logits, and nothing else of the vocabulary's size is made.

log(1 - p) and p / (1 - p) are harmless while p <= 1/2, and only a row's likeliest candidate, its
"leader", can exceed that. The leader is therefore kept out of the softmax: its 1 - p is the sum of
all the others, and its gradient is written in a form whose large terms have already cancelled.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Weights(NamedTuple):
    alpha: float
    label_smoothing: float


def loss_in_place(
    logits: Tensor, targets: Tensor, candidates: Tensor, weights: Weights, with_gradient: bool
) -> Tensor:
    """Sum the loss over rows, and overwrite `logits`: with its gradient, if `with_gradient`.

    Args:
        logits: [rows, vocabulary], in single or double precision.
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
    candidates = candidates.clamp(min=0)

    target_logit = logits.gather(1, targets)
    candidate_logits = logits.gather(1, candidates).masked_fill_(unused, -torch.inf)
    slot = candidate_logits.argmax(dim=1, keepdim=True)
    has_leader = ~unused.gather(1, slot)
    leader = candidates.gather(1, slot)
    leader_logit = candidate_logits.gather(1, slot)  # -inf in a row with no candidate
    candidate_logits.scatter_(1, slot, -torch.inf)
    mean_logit = logits.mean(dim=1, keepdim=True) if smoothing else None

    logits.scatter_(1, leader, logits.gather(1, leader).masked_fill_(has_leader, -torch.inf))
    peak = logits.amax(dim=1, keepdim=True)
    others = logits.sub_(peak).exp_()
    others_sum = others.sum(dim=1, keepdim=True)
    leader_odds = (leader_logit - peak) - others_sum.log()  # log(p / (1 - p))
    leader_penalty = F.softplus(leader_odds, threshold=40)  # -log(1 - p)

    # log p(v) = (logit(v) - top) - log_sum. With both parts small, huge logits lose no digits.
    top = torch.maximum(peak, leader_logit)
    log_sum = torch.logaddexp(leader_logit - top, (peak - top) + others_sum.log())
    probabilities = candidate_logits.sub_(top).sub_(log_sum).exp_()  # [rows, width]

    nll = torch.where(has_target, log_sum - (target_logit - top), 0).sum()
    penalty = leader_penalty.sum() - torch.log1p(-probabilities).sum()
    likelihood = nll
    if mean_logit is not None:
        uniform_nll = torch.where(has_target, log_sum - (mean_logit - top), 0).sum()
        likelihood = (1 - smoothing - spread) * nll + spread * vocabulary * uniform_nll

    if with_gradient:
        likelihood_weight = has_target.to(logits.dtype)
        odds = probabilities.div_(1 - probabilities).mul_(alpha)
        scale = likelihood_weight - odds.sum(dim=1, keepdim=True)
        p_leader, p_others = torch.sigmoid(leader_odds), torch.sigmoid(-leader_odds)
        gradient = others.mul_((p_others * scale - alpha * p_leader) / others_sum)
        gradient.scatter_add_(1, candidates, odds.scatter_(1, slot, p_leader * (scale + alpha)))
        gradient.scatter_add_(1, targets, likelihood_weight * (smoothing + spread - 1))
        if smoothing:
            gradient.sub_(likelihood_weight * spread)
    return torch.stack([likelihood + alpha * penalty, nll, penalty])
