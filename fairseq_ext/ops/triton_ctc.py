"""`ctc.sum_alignments` as one Triton kernel, since torch's own makes the host wait for the lengths.

Importing this module needs `triton`. It has been compiled and interpreted, but never run on a card.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_NEVER = tl.constexpr(-1e30)  # The log of 0. It is finite, or -inf would be taken from -inf.
_LEAST_BLOCK = 128


@triton.jit(do_not_specialize=["outputs", "states"])
def forward_backward(
    scores: tl.tensor,
    labels: tl.tensor,
    token_counts: tl.tensor,
    output_counts: tl.tensor,
    totals: tl.tensor,
    outputs: tl.tensor,
    states: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `totals` with the forward and the backward log-sums of CTC.

    A row has two programs. One sums its paths up to each state, and the other those from each state
    on. `scores` is [batch, outputs, states], and `totals` [batch, 2, outputs, states].
    """
    row = tl.program_id(0).to(tl.int64)
    backward = tl.program_id(1)  # 0 or 1
    scores = scores + row * outputs * states
    labels = labels + row * states
    totals += (2 * row + backward) * outputs * states
    output_count = tl.load(output_counts + row).to(tl.int32)
    last_state = 2 * tl.load(token_counts + row)

    state = tl.arange(0, BLOCK)
    behind = 2 * backward - 1  # The step to the state, or the position, that a path comes from.
    inside = state <= last_state
    states_passed = tl.where(backward == 1, last_state - state, state)
    label = tl.load(labels + state, inside, 0)
    can_move = inside & (states_passed > 0)
    # A path may skip the blank between two tokens that differ.
    can_skip = inside & (states_passed > 1)
    can_skip &= tl.load(labels + state + 2 * behind, can_skip, 0) != label

    arriving = tl.where(states_passed < 2, 0.0, _NEVER)  # A path starts at a blank or a token.
    position = backward * (output_count - 1)
    positions_left = output_count
    while positions_left > 0:
        place = position * states + state
        stayed = arriving + tl.load(scores + place, inside, _NEVER)
        tl.store(totals + place, stayed, inside)
        tl.debug_barrier()
        moved = tl.load(totals + place + behind, can_move, _NEVER)
        skipped = tl.load(totals + place + 2 * behind, can_skip, _NEVER)
        peak = tl.maximum(stayed, tl.maximum(moved, skipped))
        paths = tl.exp(stayed - peak) + tl.exp(moved - peak) + tl.exp(skipped - peak)
        arriving = peak + tl.log(paths)
        position -= behind
        positions_left -= 1


def sum_alignments(
    scores: Tensor, labels: Tensor, token_counts: Tensor, output_counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the `total` and the `shares` that `ctc.sum_alignments` gives for these arguments."""
    batch, outputs, _ = scores.shape
    # A path goes through states: a blank, a token, a blank, and so on. The blank's label is 0.
    blank_token_pairs = F.pad(labels[..., None], (1, 0))
    state_labels = F.pad(blank_token_pairs.flatten(1), (0, 1))
    states = state_labels.size(1)
    columns = state_labels[:, None].expand(-1, outputs, -1)
    state_scores = scores.gather(2, columns)  # [batch, output, states]

    totals = state_scores.new_full((batch, 2, outputs, states), _NEVER.value)
    block = max(triton.next_power_of_2(states), _LEAST_BLOCK)
    with torch.cuda.device(scores.device if scores.is_cuda else -1):
        forward_backward[batch, 2](
            state_scores, state_labels, token_counts, output_counts, totals, outputs, states, block
        )

    through_state = totals.sum(dim=1) - state_scores  # Both directions have counted its score.
    total = torch.where(output_counts > 0, through_state[:, 0].logsumexp(dim=1), 0)
    chances = (through_state - total[:, None, None]).exp()
    shares = torch.zeros_like(scores).scatter_add_(2, columns, chances)
    return total, shares
