"""Connectionist temporal classification (CTC; Graves et al., 2006), for outputs with a blank.

An *alignment* of a target is an output that gives it once repeats are merged and blanks dropped.
So equal neighbours need a blank between them. A row's last token has its last position alone.
"""

from importlib import import_module
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.gpu.guard import FastPath, difference, worst
from fairseq_ext.ops.candidates import NO_TOKEN
from fairseq_ext.ops.fertility import steps
from fairseq_ext.ops.spare import adjacent_repeats

TRITON_CTC = FastPath("the Triton CTC kernel")


class Posteriors(NamedTuple):
    total: Tensor
    """[batch], the log of the sum of exp(score) over a row's alignments."""
    shares: Tensor
    """[batch, output, 1 + target], the gradient of `total` for the scores: the chance of each
    symbol at each position. A token that occurs twice has all of its chance at its first place."""


def with_room(fertilities: Tensor, targets: Tensor) -> Tensor:
    """Add a copy for each blank that a target needs, to the source token that has its place.

    `fertilities` is [batch, source], and `targets` [batch, target] with `NO_TOKEN` on the right.
    """
    needed = (adjacent_repeats(targets) & (targets != NO_TOKEN)).cumsum(dim=1)
    ends = fertilities.cumsum(dim=1).clamp(max=targets.size(1))
    return fertilities + steps(F.pad(needed, (1, 0)).gather(1, ends))


@torch.no_grad()
def ctc_posteriors(scores: Tensor, targets: Tensor, real: Tensor) -> Posteriors:
    """Sum over the alignments of each row. A row must have room for one, or else no position.

    Args:
        scores: [batch, output, 1 + target], of the blank and of each target token. A number that
            is added to all of a position's scores changes no share.
        targets: [batch, target], padded on the right with `NO_TOKEN`.
        real: [batch, output], false at the padding on the right.
    """
    symbols = F.pad(targets, (1, 0), value=-1)
    first = (symbols[:, :, None] == symbols[:, None]).byte().argmax(dim=2)  # [batch, 1 + target]
    # The last token and the last position belong together, so the sum is over what comes before.
    tokens = (targets != NO_TOKEN).sum(dim=1)
    outputs = real.sum(dim=1)
    output, symbol = (torch.arange(n, device=real.device) for n in scores.shape[1:])
    ends = (output == outputs[:, None] - 1)[..., None] & (symbol == tokens[:, None])[:, None]
    inner = (output < outputs[:, None] - 1)[..., None]
    scores = scores.float()
    peaks = torch.where(inner, scores.amax(dim=2, keepdim=True), 0)  # Small sums round less.
    outputs = (outputs - 1).clamp(min=0)
    given = torch.where(inner, scores - peaks, 0), first[:, 1:], (tokens - 1).clamp(min=0), outputs

    def fast() -> Posteriors:
        return Posteriors(*import_module("fairseq_ext.ops.triton_ctc").sum_alignments(*given))

    def plain() -> Posteriors:
        return sum_alignments(*given)

    def check() -> float:
        return worst(*map(difference, fast(), plain()))

    total, shares = TRITON_CTC.run(scores.device, scores.dtype, None, check, fast, plain)
    rest = peaks.sum(dim=(1, 2)) + torch.where(ends, scores, 0).sum(dim=(1, 2))
    return Posteriors(total + rest, shares + ends)


def sum_alignments(
    scores: Tensor, labels: Tensor, token_counts: Tensor, output_counts: Tensor
) -> Posteriors:
    """Plain CTC. `labels` [batch, target] has each token's column, and the counts are [batch]."""
    inside = torch.arange(scores.size(1), device=scores.device) < output_counts[:, None]
    with torch.enable_grad():
        scores = scores.detach().requires_grad_()
        counts = output_counts.clamp(min=1), token_counts * (output_counts > 0)
        loss = F.ctc_loss(scores.transpose(0, 1), labels, *counts, reduction="none")
        (gradient,) = torch.autograd.grad(loss.sum(), scores)
    # torch takes the scores for a log-softmax, and adds that function's gradient.
    shares = torch.where(inside[..., None], scores.detach().exp() - gradient, 0)
    return Posteriors(torch.where(inside[:, 0], -loss.detach(), 0), shares)
