"""Unlikelihood between two tokens: an unwanted one, and the best other.

-log(1 - p) can also be lowered by flattening the whole distribution, which leaves the greedy choice
as it was. With p normalised over the pair, it falls only as the other token gains.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.ops.candidates import NO_TOKEN
from fairseq_ext.ops.selection import Selection


def pairwise_unlikelihood_loss(
    logits: Tensor, tokens: Tensor, mask: Tensor, *, window: int = 1
) -> Tensor:
    """The sum of -log(1 - p(token)) over marked positions, against the best other token alone.

    Args:
        logits: [batch, time, vocabulary]; position t predicts `tokens[:, t]`.
        tokens: [batch, time]
        mask: [batch, time] booleans, such as `loop_mask(tokens)`.
        window: of each run of this many marked tokens, penalise only the one with the smallest lead
            over its best other token. One changed token breaks a repeat, and there the model has
            a good alternative.
    """
    marked = Selection(mask & (tokens != NO_TOKEN))
    found = leads(marked.rows(logits), marked.rows(tokens))
    return pairwise_penalty(marked.restore(found, torch.inf), marked.mask, window)


def leads(logits: Tensor, tokens: Tensor, others: Tensor | None = None) -> Tensor:
    """How far [rows] tokens are ahead of `others`, by default the best other ones: [rows]."""
    if others is None:
        others = logits.detach().scatter(1, tokens[:, None], -torch.inf).argmax(dim=1)
    pairs = logits.gather(1, torch.stack([tokens, others], dim=1))
    pairs = pairs.to(torch.promote_types(pairs.dtype, torch.float32))
    return pairs[:, 0] - pairs[:, 1]


def pairwise_penalty(leads: Tensor, mask: Tensor, window: int) -> Tensor:
    """From [batch, time] leads and marks. A lead of infinity is never penalised."""
    if window < 1:
        raise ValueError(f"a window has at least 1 token, got {window}")
    chosen = torch.zeros_like(mask, dtype=torch.long)
    if window <= mask.size(1):
        weakest = leads.detach().unfold(1, window, 1).argmin(dim=2)
        places = weakest + torch.arange(weakest.size(1), device=mask.device)
        chosen.scatter_add_(1, places, mask.unfold(1, window, 1).all(dim=2).long())
    return F.softplus(leads.masked_fill((chosen == 0) | leads.isposinf(), -torch.inf)).sum()
