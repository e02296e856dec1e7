"""A second module on the weights of a first, which is left as it is."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.ops.products import packed_linear

Replace = Callable[[str, nn.Module], nn.Module | None]
"""From a submodule's name within its parent, and that submodule, to its stand-in if it has one."""


def share_weights(module: nn.Module, replace: Replace) -> Any:
    second = copy.copy(module)
    vars(second).pop("forward", None)  # That of --checkpoint-activations would call the first.
    second._modules = {}
    for name, child in module._modules.items():
        stand_in = None if child is None else replace(name, child)
        if stand_in is None and child is not None:
            stand_in = share_weights(child, replace)
        second._modules[name] = stand_in
    return second


class PackedLinear(nn.Module):
    """With a few rows a step, laying the weight out for the product is most of its cost."""

    def __init__(self, weight: Tensor, bias: Tensor | None, change: Tensor | None = None) -> None:
        """`change` is added to the [outputs, width] weight for the product."""
        super().__init__()
        self.weight = weight
        self.bias = bias
        whole = weight if change is None else weight + change
        self._product = packed_linear(whole, bias, working_dtype(weight))

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


class WeightState:
    """Notices when some modules' weights have moved, and unless `in_place`, when they have changed.

    It holds on to them, so that a graph never reads freed memory.
    """

    def __init__(self, *modules: nn.Module, in_place: bool = False) -> None:
        self._weights = [weight for module in modules for weight in module.parameters()]
        self._held = [weight.detach() for weight in self._weights]
        self._counted = [] if in_place else [w for w in self._weights if not w.is_inference()]
        self._marks = self._read()

    def _read(self) -> list[int]:
        return [w.data_ptr() for w in self._weights] + [w._version for w in self._counted]

    def is_stale(self) -> bool:
        return self._read() != self._marks
