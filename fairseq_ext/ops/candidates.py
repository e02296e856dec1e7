"""Which tokens unlikelihood penalises."""

from collections.abc import Sequence

import torch
from torch import Tensor

NO_TOKEN = -100
"""Fills the unused places among targets and candidates. It is torch's usual `ignore_index`."""


def context_candidates(
    targets: Tensor,
    padding_idx: int = NO_TOKEN,
    *,
    window: int | None = None,
    never: Sequence[int] = (),
    always: Sequence[int] = (),
) -> Tensor:
    """For each position, the set of its row's earlier targets, less its own target and padding.

    Args:
        targets: [batch, time]
        window: look back over this many positions only.
        never: tokens that are no candidates.
        always: tokens that are candidates, seen or not, wherever they are not the target.

    Returns:
        [batch, time, width] token ids. Each occurs once a position, and `NO_TOKEN` fills the rest.
    """
    if window is not None and window < 0:
        raise ValueError(f"the window cannot be negative, got {window}")
    time = targets.size(1)
    position = torch.arange(time, device=targets.device)

    # A position stands for its token until that token comes again. So no token counts twice, and
    # none counts where it is the target.
    by_token, order = targets.sort(dim=1, stable=True)
    following = order[:, 1:].masked_fill(by_token[:, 1:] != by_token[:, :-1], time)
    expiry = torch.full_like(order, time).scatter_(1, order[:, :-1], following)  # [batch, time]
    if window is not None:
        expiry = torch.minimum(expiry, position + window + 1)
    expiry.masked_fill_(torch.isin(targets, targets.new_tensor([padding_idx, *never, *always])), 0)

    alive = (position.int()[:, None] < expiry.int()[:, None]).tril_(-1)  # [batch, time, time]
    candidates = torch.where(alive, targets[:, None], NO_TOKEN)
    if fixed := sorted({*always} - {*never, padding_idx}):
        tokens = targets.new_tensor(fixed)
        extra = torch.where(tokens != targets[..., None], tokens, NO_TOKEN)
        candidates = torch.cat([candidates, extra], dim=2)
    return candidates.masked_fill_((targets == padding_idx)[..., None], NO_TOKEN)


def repeated_ngrams(tokens: Tensor, n: int) -> Tensor:
    """Whether each n-gram occurs earlier in its row: [batch, time] -> [batch, time - n + 1]."""
    if n < 1:
        raise ValueError(f"an n-gram has at least 1 token, got n = {n}")
    count = max(tokens.size(1) - n + 1, 0)
    same = tokens[:, :, None] == tokens[:, None, :]  # [batch, time, time]
    match = same[:, :count, :count].tril(-1)
    for shift in range(1, n):
        match &= same[:, shift : shift + count, shift : shift + count]
    return match.any(dim=2)


def repeat_mask(
    tokens: Tensor, n: int = 4, *, prefix: Tensor | None = None, onsets_only: bool = False
) -> Tensor:
    """Mark every token of each n-gram that has occurred earlier in its row.

    Args:
        tokens: [batch, time]
        prefix: [batch, prefix time] text before `tokens`, whose n-grams count as seen.
        onsets_only: keep just the first token of each marked stretch.

    Returns:
        [batch, time] booleans.
    """
    text = tokens if prefix is None else torch.cat([prefix, tokens], dim=1)
    starts = repeated_ngrams(text, n)
    marked = torch.zeros_like(text, dtype=torch.bool)
    for shift in range(n):
        marked[:, shift : shift + starts.size(1)] |= starts
    marked = marked[:, text.size(1) - tokens.size(1) :]
    return onsets(marked) if onsets_only else marked


def onsets(marked: Tensor) -> Tensor:
    """Keep the first mark of each unbroken stretch: [batch, time] -> the same."""
    first = marked.clone()
    first[:, 1:] &= ~marked[:, :-1]
    return first


def neighbor_candidates(targets: Tensor) -> Tensor:
    """For each position, the targets to its left and right, where they differ from its own.

    Args:
        targets: [batch, time], with `NO_TOKEN` for padding.

    Returns:
        [batch, time, 2] token ids, distinct at each position, and `NO_TOKEN` for the rest.
    """
    framed = torch.nn.functional.pad(targets, (1, 1), value=NO_TOKEN)
    left, right = framed[:, :-2], framed[:, 2:]
    both = torch.stack([left, right.masked_fill(right == left, NO_TOKEN)], dim=2)
    own = targets[..., None]
    return both.masked_fill((both == own) | (own == NO_TOKEN), NO_TOKEN)
