"""Running part of a training step as inference."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Switch gradients and dropout off for a while, also in the middle of a training step."""
    training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(training)
        torch.clear_autocast_cache()  # Weights that were cast just now would pass no gradient.
