"""Finding the parts of a model that training must leave alone."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.hf.pretrained import Network


class IdleParts(NamedTuple):
    """The parts of a model that take no part in writing text, such as a vision model's encoder.

    A weight that trains but gets no gradient stops training on several GPUs.
    """

    weights: set[str]
    """The names of the weights that the logits of a text do not depend on."""
    layers: set[str]
    """The names of the layers on which an adapter would have no effect."""


def find_idle_parts(network: Network) -> IdleParts:
    """Find a frozen network's idle parts by running it on a short text.

    No one text reaches all the experts of a mixture, so none of them counts as idle.
    """
    called_modules, used_weights = _trace_forward(network)
    weights = set()
    for name, weight in network.named_parameters():
        if weight not in used_weights and "expert" not in name:
            weights.add(name)
    layers = set()
    for name, module in network.named_modules():
        if not isinstance(getattr(module, "weight", None), nn.Parameter):
            continue
        is_never_called = module not in called_modules and "expert" not in name
        if is_never_called or f"{name}.weight" in weights:
            layers.add(name)
    return IdleParts(weights, layers)


@without_cudnn_attention()
def _trace_forward(network: Network) -> tuple[set[nn.Module], set[Tensor]]:
    """Return the modules that a frozen network calls, and the weights that reach its logits."""
    called_modules: set[nn.Module] = set()

    def note_call(module: nn.Module, _inputs: object) -> None:
        called_modules.add(module)

    with ExitStack() as stack, torch.inference_mode(mode=False), torch.enable_grad():
        for module in network.modules():
            stack.enter_context(module.register_forward_pre_hook(note_call))
        stack.callback(network.requires_grad_, requires_grad=False)
        network.requires_grad_(requires_grad=True)
        any_text = torch.tensor([[3, 4, 5]])
        logits = network(input_ids=any_text, use_cache=False, return_dict=True).logits
        return called_modules, _weights_behind(logits)


def _weights_behind(result: Tensor) -> set[Tensor]:
    """Return the weights that a tensor was computed from, by walking its autograd graph."""
    seen: set[Any] = set()
    waiting: list[Any] = [result.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
