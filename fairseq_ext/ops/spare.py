"""Spare copies: making an output longer than it needs to be, and taking the fillers out again."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.ops.fertility import steps
from fairseq_ext.ops.padding import right_padded


def spare_copies(
    fertilities: Tensor, real: Tensor, spare: float, limit: int, least: Tensor | None = None
) -> Tensor:
    """Add `spare` copies a word, rounding their running sum, up to `limit` output tokens.

    End-of-sentence gets none. A word that would have under its `least` copies takes them from the
    next words that can spare some. The tensors and the result are [..., source].
    """
    rank = real.long().cumsum(dim=-1)
    is_word = real & (rank < rank[..., -1:])
    ends = (fertilities * is_word).cumsum(dim=-1) + (spare * rank.float()).ceil().long()
    if least is not None:  # The surplus must never fall. ONNX has no running maximum.
        floor = (least * real).cumsum(dim=-1)
        place = torch.arange(real.size(-1), device=real.device)
        surplus = (ends - floor).clamp(min=0).float()[..., None, :] * (place <= place[:, None])
        ends = floor + surplus.amax(dim=-1).long()
    spread = steps(ends.clamp(max=limit - 1))
    return torch.where(is_word & fertilities.any(dim=-1, keepdim=True), spread, fertilities)


def adjacent_repeats(tokens: Tensor) -> Tensor:
    """[..., time] booleans, true where a token equals the one before."""
    return F.pad(tokens[..., 1:] == tokens[..., :-1], (1, 0))


def is_filler(tokens: Tensor, blank_idx: int) -> Tensor:
    """[batch, time] booleans, true at the outputs that only fill room: repeats and blanks."""
    return adjacent_repeats(tokens) | (tokens == blank_idx)


def without_fillers(tokens: Tensor, blank_idx: int, padding_idx: int) -> Tensor:
    """Drop those of [batch, time] tokens, and fill the rows up on the right."""
    fillers = is_filler(tokens, blank_idx)
    return tokens.masked_fill(fillers, padding_idx).gather(1, right_padded(fillers))
