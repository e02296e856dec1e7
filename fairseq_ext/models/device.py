"""Where a model runs."""

from typing import NamedTuple

import torch


class Placement(NamedTuple):
    """The arguments of `model.to`."""

    device: torch.device
    dtype: torch.dtype
