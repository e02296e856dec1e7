"""Supply the names that numpy has removed, and that parts of fairseq need.

Those are `--sample-break-mode eos`, `--num-batch-buckets` and the training of `nacrf_transformer`.
Only the fairseq modules that use them see the stand-in.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
from fairseq.data import data_utils, language_pair_dataset, token_block_dataset
from fairseq.modules import dynamic_crf_layer


class _NumpyWithOldNames:
    """A stand-in for the module `numpy`."""

    compat = SimpleNamespace(long=int)
    float = float

    @staticmethod
    def percentile(values: Any, q: Any, interpolation: Any = "linear") -> Any:
        return np.percentile(values, q, method=interpolation)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def apply() -> bool:
    if hasattr(np, "compat"):
        return False
    for module in (data_utils, language_pair_dataset, token_block_dataset, dynamic_crf_layer):
        module.np = _NumpyWithOldNames()
    return True
