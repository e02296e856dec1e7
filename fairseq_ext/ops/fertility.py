"""Fertilities: how often each source token is copied into the decoder's input."""

import torch
from torch import Tensor

MAX_FERTILITY = 49


def copy_positions(fertilities: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Find the source position that each output position copies.

    Args:
        fertilities: [batch, source], 0 at padding, which may be on either side.

    Returns:
        [batch, width] source positions, and [batch, width] booleans, true within the output.
    """
    ends = fertilities.cumsum(dim=1)
    output = torch.arange(width, device=ends.device).repeat(len(ends), 1)
    positions = torch.searchsorted(ends, output, right=True)
    return positions.clamp_(max=ends.size(1) - 1), output < ends[:, -1:]


def average_fertilities(probabilities: Tensor) -> Tensor:
    """The rounded expected fertility: [..., classes] -> [...]."""
    classes = torch.arange(probabilities.size(-1), device=probabilities.device)
    return (probabilities * classes).sum(dim=-1).round().long()


def sample_fertilities(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Turn uniform draws into fertilities, through the inverse of the distribution function.

    Args:
        probabilities: [batch, source, classes]
        uniforms: [batch, samples, source], in [0, 1).

    Returns:
        [batch, samples, source]
    """
    cumulative = probabilities.cumsum(dim=-1)
    draws = (uniforms.transpose(1, 2) * cumulative[..., -1:]).contiguous()
    drawn = torch.searchsorted(cumulative, draws, right=True)
    return drawn.clamp_(max=probabilities.size(-1) - 1).transpose(1, 2)


def make_decodable(fertilities: Tensor, p_zero: Tensor, lengths: Tensor, limit: int) -> Tensor:
    """Bring predicted fertilities into the form that the decoder was trained on.

    End-of-sentence gets 1 and padding 0. If no word has a copy, the word least likely to be dropped
    gets one. Copies past `limit` output tokens are cut.

    Args:
        fertilities: [batch, candidates, source], for sources that are padded on the right.
        p_zero: [batch, source] probability of fertility 0.
        lengths: [batch] source lengths, end-of-sentence included.
    """
    position = torch.arange(fertilities.size(2), device=fertilities.device)
    last = (lengths - 1)[:, None]
    is_word = position < last  # [batch, source]
    words = fertilities * is_word[:, None]
    safest = is_word & (position == p_zero.masked_fill(~is_word, 2).argmin(dim=1, keepdim=True))
    words = words + (safest[:, None] & (words.sum(dim=2, keepdim=True) == 0))
    ends = words.cumsum(dim=2).clamp_(max=limit - 1)
    return ends.diff(dim=2, prepend=torch.zeros_like(ends[..., :1])) + (position == last)[:, None]
