"""Where a model runs."""

from typing import NamedTuple

import torch


class Placement(NamedTuple):
    """The arguments of `model.to`."""

    device: torch.device
    dtype: torch.dtype


def choose_placement(cpu: bool, fp16: bool, bf16: bool = False) -> Placement:
    """A GPU if there is one, unless `cpu` is set."""
    device = "cuda" if torch.cuda.is_available() and not cpu else "cpu"
    dtype = torch.float16 if fp16 else torch.bfloat16 if bf16 else torch.float32
    return Placement(torch.device(device), dtype)
