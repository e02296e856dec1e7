"""Unlikelihood between two tokens: an unwanted one, and the best other.

-log(1 - p) can also be lowered by flattening the whole distribution, which leaves the greedy choice
as it was. With p normalised over the pair, it falls only as the other token gains.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.ops.chunks import ChunkedLayer
from fairseq_ext.ops.loss_kernel import at_least_single
from fairseq_ext.ops.padding import NO_TOKEN
from fairseq_ext.ops.selection import Selection


def pairwise_unlikelihood_loss(
    logits: Tensor, tokens: Tensor, mask: Tensor, *, window: int = 1
) -> Tensor:
    """Sum -log(1 - p(token)) over marked positions, against the best other token alone.

    Args:
        logits: [batch, time, vocabulary]; position t predicts `tokens[:, t]`.
        tokens: [batch, time]
        mask: [batch, time] booleans, such as `loop_mask(tokens)`.
        window: of each run of this many marked tokens, penalise only the one with the smallest lead
            over its best other token. One changed token breaks a repeat, and there the model has
            a good alternative.
    """
    marked = Selection(mask & (tokens != NO_TOKEN))
    leads = token_leads(marked.rows(logits), marked.rows(tokens))
    return pairwise_penalty(marked.restore(leads, torch.inf), marked.mask, window)


def token_leads(logits: Tensor, tokens: Tensor, rivals: Tensor | None = None) -> Tensor:
    """Return how far the logits of [rows] tokens are ahead of those of [rows] rivals.

    `logits` is [rows, vocabulary]. By default a token's rival is the best other one.
    """
    if rivals is None:
        rivals = _best_others(logits.detach(), tokens)
    pairs = logits.gather(1, torch.stack([tokens, rivals], dim=1))
    pairs = pairs.to(at_least_single(pairs.dtype))
    return pairs[:, 0] - pairs[:, 1]


def linear_token_leads(
    features: Tensor, weight: Tensor, tokens: Tensor, rivals: Tensor | None = None
) -> Tensor:
    """Return `token_leads` of `features @ weight.T`, without holding all those logits.

    `features` is [rows, width] and `weight` [vocabulary, width]. A lead needs only two rows of it.
    """
    if rivals is None:
        rivals = torch.empty_like(tokens)
        layer = ChunkedLayer(features.detach(), weight.detach(), with_gradient=False, largest=1)
        for rows, logits in layer.chunks():
            rivals[rows] = _best_others(logits[:, : layer.words], tokens[rows])
    dtype = at_least_single(features.dtype)
    differences = F.embedding(tokens, weight).to(dtype) - F.embedding(rivals, weight).to(dtype)
    return (features.to(dtype) * differences).sum(dim=1)


def _best_others(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return the best token of each row of [rows, vocabulary] logits, but for its [rows] token."""
    return logits.scatter(1, tokens[:, None], -torch.inf).argmax(dim=1)


def pairwise_penalty(leads: Tensor, mask: Tensor, window: int) -> Tensor:
    """Sum -log(1 - p) over the token with the smallest lead in each run of `window` marked ones.

    `leads` and `mask` are [batch, time]. A lead of infinity is never penalised.
    """
    if window < 1:
        raise ValueError(f"a window has at least 1 token, got {window}")
    times_weakest = torch.zeros_like(mask, dtype=torch.long)
    if window <= mask.size(1):
        offsets = leads.detach().unfold(1, window, 1).argmin(dim=2)  # [batch, runs]
        starts = torch.arange(offsets.size(1), device=mask.device)
        is_marked_run = mask.unfold(1, window, 1).all(dim=2)
        times_weakest.scatter_add_(1, offsets + starts, is_marked_run.long())
    spared = (times_weakest == 0) | leads.isposinf()
    return F.softplus(leads.masked_fill(spared, -torch.inf)).sum()
