"""Where a model runs."""

import logging
from typing import NamedTuple

import torch

from fairseq_ext.ops.products import has_bfloat16

logger = logging.getLogger(__name__)

_FIRST_WITH_BFLOAT16 = 8
"""The compute capability of Ampere. Older cards only emulate bfloat16."""


class Placement(NamedTuple):
    """A model's device and precision, as `model.to` takes them."""

    device: torch.device
    dtype: torch.dtype


def has_usable_gpu() -> bool:
    """Whether there is a GPU on which a kernel runs.

    PyTorch also offers a card that is too old for its build, whose first kernel fails.
    """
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


def count_cards() -> int:
    """Count the visible cards, or give 0 if this PyTorch cannot use them."""
    if not has_usable_gpu():
        return 0
    return torch.cuda.device_count()


def computes_bfloat16(cards: int) -> bool:
    """Tell whether each of the first so many cards computes in bfloat16; for none, the CPU."""
    if not cards:
        return has_bfloat16()
    oldest = min(torch.cuda.get_device_capability(card)[0] for card in range(cards))
    return oldest >= _FIRST_WITH_BFLOAT16


def choose_placement(cpu: bool, fp16: bool, bf16: bool = False) -> Placement:
    """Choose a GPU if there is one and `cpu` is not set, and the precision that is asked for."""
    use_gpu = not cpu and has_usable_gpu()
    device = torch.device("cuda" if use_gpu else "cpu")
    if fp16:
        return Placement(device, torch.float16)
    if bf16:
        return Placement(device, torch.bfloat16)
    return Placement(device, torch.float32)
