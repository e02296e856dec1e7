"""Kernels for a model that only decodes. Each weight is prepared once, at its first use."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.ops.products import packed_linear, suits_onednn
from fairseq_ext.transformer.kernels import Kernels, joined

_Product = Callable[[Tensor], Tensor]


class _FrozenKernels(Kernels):
    """The weights must not change later. `dtype` is the precision of the products."""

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
    """For oneDNN on an x86 CPU."""

    def _prepare(self, layers: tuple[nn.Linear, ...]) -> _Product:
        return packed_linear(*joined(layers), self._dtype)


class JoinedKernels(_FrozenKernels):
    """As few kernels as may be, since on a GPU their number decides the time of a small model."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._copies: list[tuple[Tensor, list[Tensor]]] = []

    def _prepare(self, layers: tuple[nn.Linear, ...]) -> _Product:
        if len(layers) == 1 and layers[0].weight.dtype == self._dtype:
            return layers[0]  # In another precision, autocast would cast it at every call.
        bias = None if layers[0].bias is None else self._copy([one.bias for one in layers])
        return partial(F.linear, weight=self._copy([one.weight for one in layers]), bias=bias)

    def _copy(self, weights: list[Tensor]) -> Tensor:
        self._copies.append((torch.cat(weights).detach().to(self._dtype), weights))
        return self._copies[-1][0]

    @torch.no_grad()
    def refresh(self) -> None:
        """Renew what `linear` has copied, in place, after the weights have changed."""
        for copy, weights in self._copies:
            torch.cat(weights, out=copy)

    def mask(self, allowed: Tensor, queries: Tensor) -> Tensor:
        return torch.zeros_like(allowed, dtype=self._dtype).masked_fill_(~allowed, -torch.inf)


def frozen_kernels(weight: Tensor) -> Kernels:
    """The best for a model with this weight, in or out of autocast."""
    return (PackedKernels if suits_onednn(weight) else JoinedKernels)(working_dtype(weight))
