"""Kernels for a student that only decodes. Each weight is prepared once, at its first use."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_ext.nat.student.kernels import Kernels, joined
from fairseq_ext.ops.products import has_bfloat16, packed_linear
from fairseq_ext.transformer.attention import additive

_Product = Callable[[Tensor], Tensor]


class _FrozenKernels(Kernels):
    """The weights must not change later."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._products: dict[tuple[nn.Linear, ...], _Product] = {}
        self._tables: dict[nn.Linear, Tensor] = {}
        self._chosen: dict[nn.Linear, nn.Linear] = {}

    def _prepare(self, layers: tuple[nn.Linear, ...]) -> _Product:
        raise NotImplementedError

    def linear(self, x: Tensor, *layers: nn.Linear) -> Tensor:
        if layers not in self._products:
            self._products[layers] = self._prepare(layers)
        return self._products[layers](x)

    def chosen(self, x: Tensor, layer: nn.Linear, outputs: Tensor) -> Tensor:
        if layer not in self._chosen:
            self._chosen[layer] = nn.Linear(layer.in_features, len(outputs), False, "meta")
            self._chosen[layer].weight = nn.Parameter(layer.weight[outputs], requires_grad=False)
        return self.linear(x, self._chosen[layer])

    def table(self, rows: Tensor, times: Tensor, layer: nn.Linear) -> Tensor:
        if layer not in self._tables:
            self._tables[layer] = layer(rows).to(self._dtype)
        return self._tables[layer][: times.size(1)].expand(len(times), -1, -1)


class PackedKernels(_FrozenKernels):
    """For oneDNN on an x86 CPU. `bfloat16` is ignored on one without those instructions."""

    def __init__(self, bfloat16: bool = False) -> None:
        super().__init__(torch.bfloat16 if bfloat16 and has_bfloat16() else torch.float32)

    def _prepare(self, layers: tuple[nn.Linear, ...]) -> _Product:
        return packed_linear(*joined(layers), self._dtype)


class GpuKernels(_FrozenKernels):
    """As few kernels as may be, since their number decides the time of a small model."""

    def _prepare(self, layers: tuple[nn.Linear, ...]) -> _Product:
        if len(layers) == 1:
            return layers[0]
        weight, bias = joined(layers)
        return partial(F.linear, weight=weight, bias=bias)

    def mask(self, allowed: Tensor, queries: Tensor) -> Tensor:
        return additive(~allowed, self._dtype)
