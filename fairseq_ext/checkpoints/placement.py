"""Where a model runs."""

from typing import NamedTuple

import torch


class Placement(NamedTuple):
    """The arguments of `model.to`."""

    device: torch.device
    dtype: torch.dtype


def choose_placement(cpu: bool, half: bool) -> Placement:
    """A GPU if there is one, unless `cpu` is set."""
    device = "cuda" if torch.cuda.is_available() and not cpu else "cpu"
    return Placement(torch.device(device), torch.float16 if half else torch.float32)
