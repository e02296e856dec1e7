"""Glancing training (Qian et al., 2021): show the decoder more targets the more it gets wrong."""

import torch
from torch import Tensor

from fairseq_ext.ops.candidates import NO_TOKEN


def reveal(guesses: Tensor, targets: Tensor, ratio: float) -> Tensor:
    """Choose at random, in each row, `ratio` times as many targets as the row has wrong guesses.

    Args:
        guesses, targets: [batch, time], with `NO_TOKEN` for padding.

    Returns:
        [batch, time]: the chosen targets, and `NO_TOKEN` elsewhere.
    """
    real = targets != NO_TOKEN
    counts = (ratio * (real & (guesses != targets)).sum(dim=1, keepdim=True)).long()
    draws = torch.rand(targets.shape, device=targets.device).masked_fill_(~real, 2)
    return targets.masked_fill(draws.argsort(dim=1).argsort(dim=1) >= counts, NO_TOKEN)
