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

_SOFTPLUS_THRESHOLD = 40  # From here on softplus(x) is x, even in double precision.


class LossWeights(NamedTuple):
    alpha: float
    label_smoothing: float


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def narrow_loss_in_place(
    logits: Tensor,
    words: int,
    targets: Tensor,
    candidates: Tensor,
    weights: LossWeights,
    scale: float | None,
) -> Tensor:
    """Run `loss_in_place` on the first `words` columns of logits in any precision.

    With a `scale`, those columns become their gradient times that.
    """
    logits = logits[:, :words]
    wide = logits.to(at_least_single(logits.dtype))
    with_gradient = scale is not None
    sums = loss_in_place(wide, targets, candidates, weights, with_gradient)
    if scale is not None and wide is not logits:
        if scale != 1:
            wide.mul_(scale)
        logits.copy_(wide)
    return sums


def loss_in_place(
    logits: Tensor, targets: Tensor, candidates: Tensor, weights: LossWeights, with_gradient: bool
) -> Tensor:
    """Sum the loss over rows, and overwrite `logits`: with its gradient, if `with_gradient`.

    Args:
        logits: [rows, vocabulary], in single or double precision.
        targets: [rows], negative where a row has no likelihood term.
        candidates: [rows, width >= 1], distinct within a row, negative where unused.

    Returns:
        [3]: the loss, the negative log-likelihood, and the penalty before alpha.
    """
    alpha = weights.alpha
    smoothing = weights.label_smoothing
    vocabulary = logits.size(1)
    spread = smoothing / max(vocabulary - 1, 1)  # What each other token gets of the target.
    has_target = (targets >= 0)[:, None]  # Every per-row value is [rows, 1].
    targets = targets.clamp(min=0)[:, None]
    candidates = _pack_candidates(candidates)
    unused = candidates < 0
    idle = unused.all(dim=1, keepdim=True) & ~has_target  # Even its NaN must not reach the sums.
    if not logits.is_cpu or idle.any():
        logits.masked_fill_(idle, 0)

    # Read the logits of the candidates and of the target. An unused slot points at the target.
    candidates = torch.where(unused, targets, candidates)
    places = torch.cat([candidates, targets], dim=1)
    listed = logits.gather(1, places)
    candidate_logits = listed[:, :-1].masked_fill(unused, -torch.inf)
    target_logit = listed[:, -1:]
    leader_slot = candidate_logits.argmax(dim=1, keepdim=True)
    leader_logit = candidate_logits.gather(1, leader_slot)  # -inf in a row with no candidate
    candidate_logits.scatter_(1, leader_slot, -torch.inf)

    mean = logits.mean(dim=1, keepdim=True) if smoothing else 0
    leader = places.gather(1, leader_slot)
    has_leader = ~unused.gather(1, leader_slot)
    others, peak = _exp_without_leader(logits, leader, has_leader)
    others_sum = others.sum(dim=1, keepdim=True)
    leader_odds = (leader_logit - peak) - others_sum.log()  # log(p / (1 - p))
    leader_penalty = F.softplus(leader_odds, threshold=_SOFTPLUS_THRESHOLD)  # -log(1 - p)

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
        odds.scatter_(1, leader_slot, p_leader * (scale + alpha))
        at_target = likelihood_weight * (smoothing + spread - 1)
        sparse_term = torch.cat([odds, at_target], dim=1)
        softmax_factor = (p_others * scale - alpha * p_leader) / others_sum
        others.mul_(softmax_factor)
        others.scatter_add_(1, places, sparse_term)
        if smoothing:
            others.sub_(likelihood_weight * spread)
    return torch.stack([likelihood + alpha * penalty, nll, penalty])


def _exp_without_leader(
    logits: Tensor, leader: Tensor, has_leader: Tensor
) -> tuple[Tensor, Tensor]:
    """Overwrite the logits with exp(logit - peak), and with 0 for each row's leader.

    It returns them, and the [rows, 1] peaks: the highest logits but the leaders'.
    """
    hidden_logit = logits.gather(1, leader).masked_fill_(has_leader, -torch.inf)
    logits.scatter_(1, leader, hidden_logit)
    peak = logits.amax(dim=1, keepdim=True)
    return logits.sub_(peak).exp_(), peak


def _pack_candidates(candidates: Tensor) -> Tensor:
    """Move the used slots to the left, and drop the spare columns: [rows, 1 to width].

    A GPU keeps all, so as not to wait for the count.
    """
    if not candidates.is_cpu or len(candidates) == 0:
        return candidates
    used = candidates >= 0
    counts = used.sum(dim=1, keepdim=True)
    width = max(int(counts.max()), 1)
    is_filled = torch.arange(width) < counts
    return unflatten(candidates[used], is_filled, fill=-1)
