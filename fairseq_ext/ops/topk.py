"""The best columns of long rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_BLOCKS = 64


def top(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.topk(k)` of [rows, columns]. Of tied columns, the best one is the first."""
    return values.max(dim=1, keepdim=True) if k == 1 else values.topk(k, dim=1)


def blocked_top(
    values: Tensor, k: int, columns: int, bias: Tensor, biased: int
) -> tuple[Tensor, Tensor]:
    """`top(values + bias, k)`, for a [columns] bias that is 0 past its first `biased`.

    On a CPU, PyTorch and ONNX Runtime vectorise the maximum but not its place. So this finds the k
    blocks with the highest maxima, and searches those alone. `values` is [rows, columns], and is
    read once. The sizes are given since a trace would take them for unknown.
    """
    count = max(n for n in range(1, min(_MOST_BLOCKS, columns // biased) + 1) if columns % n == 0)
    size = columns // count
    blocks = values.reshape(-1, size)  # [rows * count, size]
    first = (values[:, :size] + bias[:size]).amax(dim=1, keepdim=True)
    peaks = torch.cat([first, blocks.amax(dim=1).view(-1, count)[:, 1:]], dim=1)
    best = top(peaks, min(k, count))[1]
    start = count * torch.arange(best.size(0), device=best.device)[:, None]
    chosen = F.embedding(start + best, blocks) + F.embedding(best, bias.view(count, size))
    found, places = top(chosen.flatten(1), k)
    block = torch.div(places, size, rounding_mode="trunc")
    return found, (best.gather(1, block) - block) * size + places
