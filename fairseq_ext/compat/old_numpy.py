"""Supply the names that `--sample-break-mode eos` and `--num-batch-buckets` need and numpy removed.

Only the fairseq modules that use them see the stand-in.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
from fairseq.data import data_utils, language_pair_dataset, token_block_dataset


class _Numpy:
    compat = SimpleNamespace(long=int)

    @staticmethod
    def percentile(values: Any, q: Any, interpolation: Any = "linear") -> Any:
        return np.percentile(values, q, method=interpolation)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def apply() -> bool:
    if hasattr(np, "compat"):
        return False
    data_utils.np = language_pair_dataset.np = token_block_dataset.np = _Numpy()
    return True
