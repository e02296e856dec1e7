"""Keep the last batch, which fairseq drops unless its size is a multiple of 8."""

from collections.abc import Iterable
from functools import wraps
from typing import Any

import numpy as np
from fairseq.data import data_utils


def apply() -> bool:
    stock = data_utils.batch_by_size
    probe = stock(np.arange(3), lambda _: 1, required_batch_size_multiple=8)
    if len(probe) > 0:
        return False

    @wraps(stock)
    def batch_by_size(indices: Iterable[int], *args: Any, **kwargs: Any) -> list[np.ndarray]:
        order = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, np.int64)
        if len(order) == 0:
            return []
        batches = list(stock(order, *args, **kwargs))
        batched = sum(len(batch) for batch in batches)
        if batched < len(order):
            batches.append(order[batched:])
        return batches

    data_utils.batch_by_size = batch_by_size
    return True
