"""Running part of a training step without dropout, or as inference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def in_mode(module: torch.nn.Module, training: bool) -> Iterator[None]:
    """Put a module into training or evaluation mode for a while."""
    was_training = module.training
    module.train(training)
    try:
        yield
    finally:
        module.train(was_training)


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Switch gradients and dropout off for a while, also in the middle of a training step."""
    try:
        with in_mode(module, training=False), torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()  # Weights that were cast just now would pass no gradient.


@contextmanager
def without_dropout(model: torch.nn.Module) -> Iterator[None]:
    """Switch dropout off for a while, and keep the gradients."""
    with ExitStack() as stack:
        stack.enter_context(in_mode(model, training=False))
        for layer in model.modules():
            if hasattr(layer, "precheckpoint_forward"):  # fairseq has wrapped it.
                stack.enter_context(layer.register_forward_hook(_rerun_without_dropout))
        yield


def _rerun_without_dropout(
    layer: torch.nn.Module, _inputs: object, output: torch.Tensor | tuple[torch.Tensor, ...]
) -> None:
    """Switch a layer's dropout off while --checkpoint-activations reruns it for its gradient."""
    states = output if isinstance(output, torch.Tensor) else output[0]
    node = states.grad_fn
    if node is not None:
        rerun = ExitStack()
        node.register_prehook(lambda _: rerun.enter_context(in_mode(layer, training=False)))
        node.register_hook(lambda *_: rerun.close())
