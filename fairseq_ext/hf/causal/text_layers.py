"""Which parts of a model take part in writing text, as a vision model's encoder does not.

A weight that trains but gets no gradient stops training on several GPUs.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fairseq_ext.gpu.attention import without_cudnn_attention


class Idle(NamedTuple):
    weights: set[str]
    """Those that the logits of a text do not depend on."""
    layers: set[str]
    """Those on which an adapter would have no effect."""


@without_cudnn_attention()
def idle_parts(network: Any) -> Idle:
    """Found by running the frozen network. No one text reaches all experts, so none is idle."""
    called: set[nn.Module] = set()
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        for module in network.modules():
            stack.enter_context(module.register_forward_pre_hook(lambda m, _: called.add(m)))
        stack.callback(network.requires_grad_, False)
        tokens = torch.tensor([[3, 4, 5]])
        output = network.requires_grad_(True)(input_ids=tokens, use_cache=False, return_dict=True)
        reached = _leaves(output.logits)
    weights = {n for n, w in network.named_parameters() if w not in reached and "expert" not in n}
    layers = {
        name
        for name, module in network.named_modules()
        if isinstance(getattr(module, "weight", None), nn.Parameter)
        and (f"{name}.weight" in weights or (module not in called and "expert" not in name))
    }
    return Idle(weights, layers)


def _leaves(result: Tensor) -> set[Tensor]:
    """The weights that it was computed from."""
    seen: set[Any] = set()
    waiting: list[Any] = [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
