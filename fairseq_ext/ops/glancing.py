"""Glancing training (Qian et al., 2021): show the decoder more targets the more it gets wrong."""

import torch
from torch import Tensor

from fairseq_ext.ops.padding import NO_TOKEN

_LAST_DRAW = 2  # Above every uniform draw, so padding is never chosen.


def reveal_targets(guesses: Tensor, targets: Tensor, ratio: float) -> Tensor:
    """Choose at random, in each row, `ratio` times as many targets as the row has wrong guesses.

    Args:
        guesses, targets: [batch, time], with `NO_TOKEN` for padding.

    Returns:
        [batch, time]: the chosen targets, and `NO_TOKEN` elsewhere.
    """
    real = targets != NO_TOKEN
    errors = (real & (guesses != targets)).sum(dim=1, keepdim=True)
    counts = (ratio * errors).long()
    draws = torch.rand(targets.shape, device=targets.device).masked_fill_(~real, _LAST_DRAW)
    ranks = draws.argsort(dim=1).argsort(dim=1)
    return targets.masked_fill(ranks >= counts, NO_TOKEN)
