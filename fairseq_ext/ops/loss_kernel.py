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

from fairseq_ext.ops.padding import unflatten


class Weights(NamedTuple):
    alpha: float
    label_smoothing: float


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def narrow_loss_in_place(
    logits: Tensor,
    words: int,
    targets: Tensor,
    candidates: Tensor,
    weights: Weights,
    scale: float | None,
) -> Tensor:
    """`loss_in_place` of the first `words` columns, in any precision.

    With a `scale`, they become their gradient times that.
    """
    logits = logits[:, :words]
    wide = logits.to(at_least_single(logits.dtype))
    sums = loss_in_place(wide, targets, candidates, weights, scale is not None)
    if scale is not None and wide is not logits:
        logits.copy_(wide if scale == 1 else wide.mul_(scale))
    return sums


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
    candidates = _packed(candidates)
    unused = candidates < 0
    idle = unused.all(dim=1, keepdim=True) & ~has_target  # Even its NaN must not reach the sums.
    if not logits.is_cpu or idle.any():
        logits.masked_fill_(idle, 0)
    places = torch.cat([torch.where(unused, targets, candidates), targets], dim=1)

    listed = logits.gather(1, places)
    candidate_logits = listed[:, :-1].masked_fill(unused, -torch.inf)
    target_logit = listed[:, -1:]
    slot = candidate_logits.argmax(dim=1, keepdim=True)
    leader_logit = candidate_logits.gather(1, slot)  # -inf in a row with no candidate
    candidate_logits.scatter_(1, slot, -torch.inf)

    mean = logits.mean(dim=1, keepdim=True) if smoothing else 0
    leader = places.gather(1, slot)
    hidden = logits.gather(1, leader).masked_fill_(~unused.gather(1, slot), -torch.inf)
    peak = logits.scatter_(1, leader, hidden).amax(dim=1, keepdim=True)
    others = logits.sub_(peak).exp_()  # 0 for the leader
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
    if smoothing:
        uniform_nll = torch.where(has_target, log_sum - (mean - top), 0).sum()
        likelihood = (1 - smoothing - spread) * nll + spread * vocabulary * uniform_nll

    if with_gradient:
        likelihood_weight = has_target.to(listed.dtype)
        odds = probabilities.div_(1 - probabilities).mul_(alpha)
        scale = likelihood_weight - odds.sum(dim=1, keepdim=True)
        p_leader = torch.sigmoid(leader_odds)
        p_others = torch.sigmoid(-leader_odds)
        odds.scatter_(1, slot, p_leader * (scale + alpha))
        additions = torch.cat([odds, likelihood_weight * (smoothing + spread - 1)], dim=1)
        others.mul_((p_others * scale - alpha * p_leader) / others_sum)
        others.scatter_add_(1, places, additions)
        if smoothing:
            others.sub_(likelihood_weight * spread)
    return torch.stack([likelihood + alpha * penalty, nll, penalty])


def _packed(candidates: Tensor) -> Tensor:
    """[rows, width] -> [rows, 1 to width]. A GPU keeps all, so as not to wait for the count."""
    if not candidates.is_cpu or len(candidates) == 0:
        return candidates
    used = candidates >= 0
    counts = used.sum(dim=1, keepdim=True)
    return unflatten(candidates[used], torch.arange(max(int(counts.max()), 1)) < counts, -1)
