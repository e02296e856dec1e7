"""Let `--iter-decode-with-beam` choose among scores on a GPU, or in bfloat16.

fairseq hands the scores of a sentence's lengths to `np.argmax` as tensors, which numpy can read
only from a CPU and in its own types. That is the generator's one use of numpy.
"""

from types import SimpleNamespace

import torch
from fairseq import iterative_refinement_generator
from torch import Tensor


def _argmax(scores: list[Tensor]) -> int:
    return int(torch.stack(scores).argmax())


def apply() -> bool:
    iterative_refinement_generator.np = SimpleNamespace(argmax=_argmax)
    return True
