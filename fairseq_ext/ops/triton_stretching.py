"""`stretching.best_places` as one Triton kernel, with a program for each row.

Importing this module needs `triton`. It has been compiled and interpreted, but never run on a card.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["outputs", "tokens"])
def best_path(
    totals: tl.tensor,
    token_counts: tl.tensor,
    output_counts: tl.tensor,
    places: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`totals` comes as the scores, and becomes the best total of the paths that end in each."""
    row = tl.program_id(0).to(tl.int64)
    totals, places = totals + row * outputs * tokens, places + row * outputs
    last, token = tl.load(output_counts + row).to(tl.int32) - 1, tl.arange(0, BLOCK)
    inside = token < tokens
    best = tl.load(totals + token, token == 0, -float("inf"))
    position = 0
    while position < last:
        here = totals + position * tokens + token
        tl.store(here, best, inside)
        tl.debug_barrier()
        before = tl.load(here - 1, inside & (token > 0), -float("inf"))
        best = tl.maximum(before, best) + tl.load(here + tokens, inside, 0.0)
        position += 1

    place, position = tl.maximum(tl.load(token_counts + row).to(tl.int32) - 1, 0), last
    while position > 0:
        tl.store(places + position, place)
        above = totals + (position - 1) * tokens + place
        moved = tl.load(above - 1, place > 0, -float("inf")) > tl.load(above)
        place = tl.maximum(tl.where(moved | (position == last), place - 1, place), 0)
        position -= 1
    tl.store(places, place)


def best_places(scores: Tensor, token_counts: Tensor, output_counts: Tensor) -> Tensor:
    batch, outputs, tokens = scores.shape
    totals = scores.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    places = token_counts.new_zeros(batch, outputs)
    block = max(triton.next_power_of_2(tokens), 128)
    with torch.cuda.device(scores.device if scores.is_cuda else -1):
        best_path[(batch,)](totals, token_counts, output_counts, places, outputs, tokens, block)
    return places
