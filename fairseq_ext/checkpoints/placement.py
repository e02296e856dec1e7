"""Where a model runs."""

import logging
from typing import NamedTuple

import torch

logger = logging.getLogger(__name__)


class Placement(NamedTuple):
    """The arguments of `model.to`."""

    device: torch.device
    dtype: torch.dtype


def has_usable_gpu() -> bool:
    """PyTorch also offers a card that is too old for its build, whose first kernel fails."""
    if not torch.cuda.is_available():
        return False
    try:
        torch.ones(1, device="cuda").add(1).item()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        logger.warning("this PyTorch cannot use the GPU, so the CPU does the work (%s)", cause)
        return False
    return True


def choose_placement(cpu: bool, fp16: bool, bf16: bool = False) -> Placement:
    """A GPU if there is one, unless `cpu` is set."""
    device = "cuda" if not cpu and has_usable_gpu() else "cpu"
    dtype = torch.float16 if fp16 else torch.bfloat16 if bf16 else torch.float32
    return Placement(torch.device(device), dtype)
