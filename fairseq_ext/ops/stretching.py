"""Fitting a target to an output that is longer, by letting its tokens repeat."""

from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.gpu.guard import FastPath, difference
from fairseq_ext.ops.candidates import NO_TOKEN
from fairseq_ext.ops.fertility import steps
from fairseq_ext.ops.padding import right_padded

TRITON_STRETCH = FastPath("the Triton search for stretched targets")

_PULL = 3.0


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


def evenness(targets: Tensor, real: Tensor) -> Tensor:
    """A log-prior [batch, output, target] for `stretch`, which favours an even spread.

    Without it, training ends up giving all the spare room to the full stop. The variance of a
    token's place grows with the length of its sentence.
    """
    tokens, outputs = (
        (mask.sum(dim=1) - 1).clamp(min=1)[:, None, None] for mask in (targets != NO_TOKEN, real)
    )
    output, token = (torch.arange(x.size(1), device=x.device) + 0.5 for x in (real, targets))
    return -_PULL / tokens * (output[:, None] * tokens / outputs - token) ** 2


def stretch(scores: Tensor, targets: Tensor, real: Tensor) -> Tensor:
    """Give each target token one or more output positions, in order, for the best total score.

    A row's last token gets its last position alone. No row may have more tokens than positions.

    Args:
        scores: [batch, output, target], of each position for each token.
        targets: [batch, target], padded on the right with `NO_TOKEN`.
        real: [batch, output], false at the padding on the right.

    Returns:
        [batch, output] tokens, with `NO_TOKEN` at the padding.
    """
    counts = (targets != NO_TOKEN).sum(dim=1), real.sum(dim=1)

    def fast() -> Tensor:
        return import_module("fairseq_ext.ops.triton_stretching").best_places(scores, *counts)

    def plain() -> Tensor:
        return best_places(scores, *counts)

    def check() -> float:
        if not scores.isfinite().all():
            return torch.nan
        return difference(((fast() == plain()) | ~real).all(), real.new_ones(()))

    places = TRITON_STRETCH.run(scores.device, scores.dtype, None, check, fast, plain)
    return targets.gather(1, places).masked_fill_(~real, NO_TOKEN)


def best_places(scores: Tensor, token_counts: Tensor, output_counts: Tensor) -> Tensor:
    """For `stretch`, each output's place in the target: [batch, output]. The counts are [batch]."""
    best = torch.full_like(scores[:, 0], -torch.inf)  # Of the paths that end in each token.
    best[:, 0] = scores[:, 0, 0]
    moved = [torch.zeros_like(best, dtype=torch.bool)]
    for column in scores.unbind(1)[1:]:
        before = F.pad(best[:, :-1], (1, 0), value=-torch.inf)
        moved.append(before > best)
        best = torch.maximum(before, best) + column

    place, last, places = token_counts[:, None] - 1, output_counts[:, None] - 1, []
    for position in reversed(range(scores.size(1))):
        places.append(place := place.clamp(min=0))
        move = (position == last) | ((position < last) & moved[position].gather(1, place))
        place = place - move.long()
    return torch.cat(places[::-1], dim=1)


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
