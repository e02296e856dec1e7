"""`ctc.sum_alignments` as one Triton kernel, since torch's own makes the host wait for the lengths.

Importing this module needs `triton`. It has been compiled and interpreted, but never run on a card.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_NEVER = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["outputs", "states"])
def both_ways(
    scores: tl.tensor,
    labels: tl.tensor,
    token_counts: tl.tensor,
    output_counts: tl.tensor,
    totals: tl.tensor,
    outputs: tl.tensor,
    states: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program sums a row's paths up to each state, and another those from each state on."""
    row = tl.program_id(0).to(tl.int64)
    backward = tl.program_id(1)
    scores = scores + row * outputs * states
    labels = labels + row * states
    totals += (2 * row + backward) * outputs * states
    count = tl.load(output_counts + row).to(tl.int32)
    last = 2 * tl.load(token_counts + row)
    state = tl.arange(0, BLOCK)
    way = 2 * backward - 1
    inside = state <= last
    done = tl.where(backward == 1, last - state, state)
    own = tl.load(labels + state, inside, 0)
    moves = inside & (done > 0)
    skips = inside & (done > 1)
    skips &= tl.load(labels + state + 2 * way, skips, 0) != own
    arrived = tl.where(done < 2, 0.0, _NEVER)
    position = backward * (count - 1)
    left = count
    while left > 0:
        place = position * states + state
        total = arrived + tl.load(scores + place, inside, _NEVER)
        tl.store(totals + place, total, inside)
        tl.debug_barrier()
        near = tl.load(totals + place + way, moves, _NEVER)
        far = tl.load(totals + place + 2 * way, skips, _NEVER)
        peak = tl.maximum(total, tl.maximum(near, far))
        arrived = peak + tl.log(tl.exp(total - peak) + tl.exp(near - peak) + tl.exp(far - peak))
        position -= way
        left -= 1


def sum_alignments(
    scores: Tensor, labels: Tensor, token_counts: Tensor, output_counts: Tensor
) -> tuple[Tensor, Tensor]:
    batch, outputs, _ = scores.shape
    # A path goes through states: a blank, a token, a blank, and so on.
    labels = F.pad(F.pad(labels[..., None], (1, 0)).flatten(1), (0, 1))
    states = labels.size(1)
    columns = labels[:, None].expand(-1, outputs, -1)
    own = scores.gather(2, columns)  # [batch, output, states]
    totals = own.new_full((batch, 2, outputs, states), _NEVER.value)
    block = max(triton.next_power_of_2(states), 128)
    with torch.cuda.device(scores.device if scores.is_cuda else -1):
        counts = token_counts, output_counts
        both_ways[batch, 2](own, labels, *counts, totals, outputs, states, block)
    through = totals.sum(dim=1) - own
    total = torch.where(output_counts > 0, through[:, 0].logsumexp(dim=1), 0)
    chances = (through - total[:, None, None]).exp()
    return total, torch.zeros_like(scores).scatter_add_(2, columns, chances)
