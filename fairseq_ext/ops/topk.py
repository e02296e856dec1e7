"""The best columns of long rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_BLOCKS = 64


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k best values in each row of [rows, columns], and their columns.

    It is `values.topk(k)`, but for k = 1 the first of tied columns wins.
    """
    if k == 1:
        return values.max(dim=1, keepdim=True)
    return values.topk(k, dim=1)


def blocked_top_k(
    values: Tensor, k: int, columns: int, bias: Tensor, biased: int
) -> tuple[Tensor, Tensor]:
    """Return `top_k(values + bias, k)`, for a [columns] bias that is 0 past its first `biased`.

    On a CPU, PyTorch and ONNX Runtime vectorise the maximum but not its place. So this finds the k
    blocks with the highest maxima, and searches those alone. `values` is [rows, columns], and is
    read once. The sizes are given since a trace would take them for unknown.
    """
    block_count = _count_blocks(columns, least_size=biased)
    block_size = columns // block_count
    blocks = values.reshape(-1, block_size)  # [rows * block count, block size]

    # Only the first block has a bias.
    first_peak = (values[:, :block_size] + bias[:block_size]).amax(dim=1, keepdim=True)
    other_peaks = blocks.amax(dim=1).view(-1, block_count)[:, 1:]
    peaks = torch.cat([first_peak, other_peaks], dim=1)
    _, best_blocks = top_k(peaks, min(k, block_count))  # [rows, k]

    rows = torch.arange(best_blocks.size(0), device=best_blocks.device)[:, None]
    block_values = F.embedding(block_count * rows + best_blocks, blocks)  # [rows, k, block size]
    block_biases = F.embedding(best_blocks, bias.view(block_count, block_size))
    best_values, places = top_k((block_values + block_biases).flatten(1), k)

    # A place counts through the chosen blocks, so it moves as far as its block has moved.
    rank = torch.div(places, block_size, rounding_mode="trunc")
    shift = (best_blocks.gather(1, rank) - rank) * block_size
    return best_values, shift + places


def _count_blocks(columns: int, least_size: int) -> int:
    """Return the largest number of equal blocks, of at least that size, that fill the columns."""
    most = min(_MOST_BLOCKS, columns // least_size)
    return max(count for count in range(1, most + 1) if columns % count == 0)
