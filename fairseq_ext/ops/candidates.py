"""The tokens that unlikelihood penalises at each position of true text."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.ops.padding import NO_TOKEN
from fairseq_ext.ops.selection import Selection, among, token_ids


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
        reach = time - 1 if window is None else min(window, time - 1)
        reach = max(reach, 1)
        # Positions are numbered through the whole batch, row after row.
        position = torch.arange(batch * time, device=targets.device).view(batch, time)

        # A position stands for its token until that token comes again, or its row ends. So no token
        # counts twice, and none counts where it is the target.
        expiry = _next_occurrences(targets)
        expiry += position[:, :1]
        never_listed = among(targets, [padding_idx, *never, *always]) | (window == 0)
        expiry.masked_fill_(never_listed, 0)
        self._earlier_tokens = _windows_before(targets, reach)
        self._earlier_expiry = _windows_before(expiry, reach)

        target = targets.reshape(-1, 1)
        self._real = (target != padding_idx) & (target >= 0)
        # Padding stands where everything has expired, so it has no candidates.
        self._position = position.view(-1, 1).masked_fill(~self._real, batch * time)

        always_listed = sorted(set(always) - {*never, padding_idx})
        always_ids = token_ids(tuple(always_listed), targets.device)
        self._always = torch.where((always_ids != target) & self._real, always_ids, NO_TOKEN)

        self._kept_positions: Tensor | None = None
        self.shape: tuple[int, ...] = (batch, time, reach + len(always_ids))

    def select(self, selection: Selection) -> "ContextCandidates":
        """Return the candidates of `selection.rows`. The selection may leave out only padding."""
        selected = copy.copy(self)
        rows = len(self._position)
        if selection.mask.is_cpu:
            selected._kept_positions = selection.mask.flatten().nonzero()[:, 0]
            rows = len(selected._kept_positions)
        selected.shape = (rows, self.shape[-1])
        return selected

    def real_rows(self) -> Tensor:
        """Return [rows] booleans, false at the padding, which has no candidates."""
        if self._kept_positions is None:
            return self._real[:, 0]
        return self._real[self._kept_positions, 0]

    def __getitem__(self, rows: slice) -> Tensor:
        """List the [rows, width] candidates of some rows. The rows run through all positions."""
        positions = rows if self._kept_positions is None else self._kept_positions[rows]
        is_current = self._earlier_expiry[positions] > self._position[positions]
        earlier = torch.where(is_current, self._earlier_tokens[positions], NO_TOKEN)
        if self._always.size(1) == 0:
            return earlier
        return torch.cat([earlier, self._always[positions]], dim=1)


def _next_occurrences(tokens: Tensor) -> Tensor:
    """Return where each of [batch, time] tokens comes next in its row, or `time` for nowhere."""
    time = tokens.size(1)
    sorted_tokens, places = tokens.sort(dim=1, stable=True)
    is_last_of_its_kind = sorted_tokens[:, 1:] != sorted_tokens[:, :-1]
    next_places = places[:, 1:].masked_fill(is_last_of_its_kind, time)
    return torch.full_like(places, time).scatter_(1, places[:, :-1], next_places)


def _windows_before(values: Tensor, reach: int) -> Tensor:
    """Return a [batch * time, reach] view, whose row i holds the values before position i."""
    flat = F.pad(values.flatten(), (reach, 0))
    return flat.unfold(0, reach, 1)[:-1]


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
    always_ids = token_ids(tuple(always), targets.device).expand(*targets.shape, -1)
    tokens = torch.cat([listed.to(targets), always_ids], dim=2)
    tokens = tokens.sort(dim=2).values  # So a duplicate follows its like.
    dropped = (tokens == targets[..., None]) | among(tokens, never)
    dropped[..., 1:] |= tokens[..., 1:] == tokens[..., :-1]
    return tokens.masked_fill(dropped, NO_TOKEN)


def neighbor_candidates(targets: Tensor) -> Tensor:
    """For each position, the targets to its left and right, where they differ from its own.

    Args:
        targets: [batch, time], with `NO_TOKEN` for padding.

    Returns:
        [batch, time, 2] token ids, distinct at each position, and `NO_TOKEN` for the rest.
    """
    with_margins = F.pad(targets, (1, 1), value=NO_TOKEN)
    left = with_margins[:, :-2]
    right = with_margins[:, 2:]
    right = right.masked_fill(right == left, NO_TOKEN)
    neighbors = torch.stack([left, right], dim=2)
    target = targets[..., None]
    return neighbors.masked_fill((neighbors == target) | (target == NO_TOKEN), NO_TOKEN)
