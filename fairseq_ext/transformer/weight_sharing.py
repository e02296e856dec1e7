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
    """Copy a tree of modules but not its weights, with the stand-ins that `replace` gives.

    The result is of the module's own class.
    """
    clone = copy.copy(module)
    vars(clone).pop("forward", None)  # That of --checkpoint-activations would call the original.
    clone._modules = {}
    for name, child in module._modules.items():
        if child is None:
            clone._modules[name] = None
            continue
        stand_in = replace(name, child)
        if stand_in is None:
            stand_in = share_weights(child, replace)
        clone._modules[name] = stand_in
    return clone


class PackedLinear(nn.Module):
    """A linear layer whose weight is laid out for the product once.

    With a few rows a step, doing that at each call is most of the product's cost.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, change: Tensor | None = None) -> None:
        """Pack the [outputs, width] weight. `change` is added to it, for the product alone."""
        super().__init__()
        self.weight = weight
        self.bias = bias
        effective_weight = weight if change is None else weight + change
        self._product = packed_linear(effective_weight, bias, working_dtype(weight))

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


class WeightState:
    """Notices when some modules' weights have moved, and unless `in_place`, when they have changed.

    It holds on to them, so that a graph never reads freed memory.
    """

    def __init__(self, *modules: nn.Module, in_place: bool = False) -> None:
        self._weights: list[Tensor] = []
        for module in modules:
            self._weights.extend(module.parameters())
        self._kept_alive = [weight.detach() for weight in self._weights]
        self._versioned: list[Tensor] = []
        if not in_place:  # A tensor from inference mode has no version.
            self._versioned = [weight for weight in self._weights if not weight.is_inference()]
        self._first_fingerprint = self._fingerprint()

    def _fingerprint(self) -> list[int]:
        addresses = [weight.data_ptr() for weight in self._weights]
        versions = [weight._version for weight in self._versioned]
        return addresses + versions

    def is_stale(self) -> bool:
        return self._fingerprint() != self._first_fingerprint
