"""Which tokens unlikelihood penalises."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.ops.selection import Selection, among, token_ids

NO_TOKEN = -100
"""Fills the unused places among targets and candidates. It is torch's usual `ignore_index`."""

_AT_ONCE = 256  # So many n-grams of a row are compared with the others at a time.


class ContextCandidates:
    """`context_candidates`, for the losses to list a few positions at a time.

    It takes the same arguments, and its memory is linear in the length of a row. Its attributes and
    methods are private.
    """

    def __init__(
        self,
        targets: Tensor,
        padding_idx: int = NO_TOKEN,
        *,
        window: int | None = None,
        never: Sequence[int] = (),
        always: Sequence[int] = (),
    ) -> None:
        if window is not None and window < 0:
            raise ValueError(f"the window cannot be negative, got {window}")
        batch, time = targets.shape
        reach = max(time - 1 if window is None else min(window, time - 1), 1)
        position = torch.arange(batch * time, device=targets.device).view(batch, time)

        # A position stands for its token until that token comes again, or its row ends. So no token
        # counts twice, and none counts where it is the target.
        by_token, order = targets.sort(dim=1, stable=True)
        following = order[:, 1:].masked_fill(by_token[:, 1:] != by_token[:, :-1], time)
        expiry = torch.full_like(order, time).scatter_(1, order[:, :-1], following)
        expiry += position[:, :1]
        expiry.masked_fill_(among(targets, [padding_idx, *never, *always]) | (window == 0), 0)

        # Row i of each view holds the `reach` positions before position i.
        self._tokens, self._expiry = (
            F.pad(values.flatten(), (reach, 0)).unfold(0, reach, 1)[:-1]
            for values in (targets, expiry)
        )
        own = targets.reshape(-1, 1)
        self._real = (own != padding_idx) & (own >= 0)
        self._position = position.view(-1, 1).masked_fill(~self._real, batch * time)
        fixed = token_ids(tuple(sorted({*always} - {*never, padding_idx})), targets.device)
        self._fixed = torch.where((fixed != own) & self._real, fixed, NO_TOKEN)
        self._kept: Tensor | None = None
        self.shape: tuple[int, ...] = (batch, time, reach + len(fixed))

    def select(self, selection: Selection) -> "ContextCandidates":
        """Those of `selection.rows`, for a selection that leaves out only padding."""
        part = copy.copy(self)
        if selection.mask.is_cpu:
            part._kept = selection.mask.flatten().nonzero()[:, 0]
        part.shape = len(self._position if part._kept is None else part._kept), self.shape[-1]
        return part

    def real(self) -> Tensor:
        """[rows] booleans, false at the padding, which has no candidates."""
        return self._real[:, 0] if self._kept is None else self._real[self._kept, 0]

    def __getitem__(self, rows: slice) -> Tensor:
        """[rows, width], where the rows run through all positions."""
        at = rows if self._kept is None else self._kept[rows]
        listed = torch.where(self._expiry[at] > self._position[at], self._tokens[at], NO_TOKEN)
        return torch.cat([listed, self._fixed[at]], dim=1) if self._fixed.size(1) else listed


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
        targets: [batch, time]. `NO_TOKEN` is padding, whatever the `padding_idx`.
        window: look back over this many positions only.
        never: tokens that are no candidates.
        always: tokens that are candidates, seen or not, wherever they are not the target.

    Returns:
        [batch, time, width] token ids. Each occurs once a position, and `NO_TOKEN` fills the rest.
        The width grows with the window, or without one with the time.
    """
    lazy = ContextCandidates(targets, padding_idx, window=window, never=never, always=always)
    return lazy[:].reshape(lazy.shape)


def candidate_sets(
    listed: Tensor, targets: Tensor, *, never: Sequence[int], always: Sequence[int]
) -> Tensor:
    """Turn any lists of candidates into what the losses take: sets without the position's target.

    Args:
        listed: [batch, time, any] token ids, with `NO_TOKEN` in the unused places.
        targets: [batch, time]

    Returns:
        [batch, time, any + len(always)], with `NO_TOKEN` for each token that was taken out.
    """
    fixed = token_ids(tuple(always), targets.device).expand(*targets.shape, -1)
    tokens = torch.cat([listed.to(targets), fixed], dim=2).sort(dim=2).values
    dropped = (tokens == targets[..., None]) | among(tokens, never)
    dropped[..., 1:] |= tokens[..., 1:] == tokens[..., :-1]
    return tokens.masked_fill(dropped, NO_TOKEN)


def count_ngrams(tokens: Tensor, n: int, others: Tensor | None = None) -> Tensor:
    """How often each n-gram has occurred earlier in its row, or else occurs in its row of `others`.

    [batch, time] -> [batch, time - n + 1], in memory that is linear in the time. An n-gram that
    holds `NO_TOKEN` counts 0.
    """
    if n < 1:
        raise ValueError(f"an n-gram has at least 1 token, got n = {n}")
    counts = []
    for start in range(0, max(tokens.size(1) - n + 1, 1), _AT_ONCE):
        end = start + _AT_ONCE + n - 1
        match = _same_ngrams(tokens[:, start:end], tokens[:, :end] if others is None else others, n)
        counts.append((match.tril_(start - 1) if others is None else match).sum(dim=2))
    return torch.cat(counts, dim=1)


def _same_ngrams(tokens: Tensor, others: Tensor, n: int) -> Tensor:
    """Which n-grams of two [batch, any] texts are equal: [batch, n-grams, other n-grams]."""
    ours, theirs = (max(text.size(1) - n + 1, 0) for text in (tokens, others))
    same = tokens[:, :, None] == others[:, None, :]
    same &= tokens[:, :, None].long() != NO_TOKEN
    match = same[:, :ours, :theirs].clone()
    for shift in range(1, n):
        match &= same[:, shift : shift + ours, shift : shift + theirs]
    return match


def repeated_ngrams(tokens: Tensor, n: int) -> Tensor:
    """Whether each n-gram occurs earlier in its row: [batch, time] -> [batch, time - n + 1]."""
    return count_ngrams(tokens, n) > 0


def ends_repeat(tokens: Tensor, n: int) -> Tensor:
    """[batch, time]: whether each token ends an n-gram that occurs earlier in its row."""
    marked = torch.zeros_like(tokens, dtype=torch.bool)
    marked[:, n - 1 :] = repeated_ngrams(tokens, n)
    return marked


def ngram_tokens(starts: Tensor, n: int, time: int) -> Tensor:
    """Mark all tokens of the marked n-grams: [batch, time - n + 1] -> [batch, time]."""
    marked = starts.new_zeros(len(starts), time)
    for shift in range(n):
        marked[:, shift : shift + starts.size(1)] |= starts
    return marked


def repeat_mask(
    tokens: Tensor, n: int = 4, *, prefix: Tensor | None = None, onsets_only: bool = False
) -> Tensor:
    """Mark every token of each n-gram that has occurred earlier in its row.

    Args:
        tokens: [batch, time]. An n-gram that holds `NO_TOKEN` is never a repeat.
        prefix: [batch, prefix time] text before `tokens`, whose n-grams count as seen.
        onsets_only: keep just the first token of each marked stretch.

    Returns:
        [batch, time] booleans.
    """
    text = tokens if prefix is None else torch.cat([prefix, tokens], dim=1)
    marked = ngram_tokens(repeated_ngrams(text, n), n, text.size(1))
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
    framed = F.pad(targets, (1, 1), value=NO_TOKEN)
    left = framed[:, :-2]
    right = framed[:, 2:]
    both = torch.stack([left, right.masked_fill(right == left, NO_TOKEN)], dim=2)
    own = targets[..., None]
    return both.masked_fill((both == own) | (own == NO_TOKEN), NO_TOKEN)
