"""Kernels for a student that only decodes, on an x86 CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fairseq_ext.nat.student.kernels import Kernels, joined
from fairseq_ext.ops.products import has_bfloat16, packed_linear


class PackedKernels(Kernels):
    """Lays each weight out for oneDNN once, at its first use. The weights must not change later.

    `bfloat16` is ignored on a CPU without those instructions.
    """

    def __init__(self, bfloat16: bool = False) -> None:
        self._dtype = torch.bfloat16 if bfloat16 and has_bfloat16() else torch.float32
        self._products: dict[tuple[nn.Linear, ...], Callable[[Tensor], Tensor]] = {}
        self._tables: dict[nn.Linear, Tensor] = {}

    def linear(self, x: Tensor, *layers: nn.Linear) -> Tensor:
        if layers not in self._products:
            self._products[layers] = packed_linear(*joined(layers), self._dtype)
        return self._products[layers](x)

    def table(self, rows: Tensor, times: Tensor, layer: nn.Linear) -> Tensor:
        if layer not in self._tables:
            self._tables[layer] = layer(rows).to(self._dtype)
        return self._tables[layer][: times.size(1)].expand(len(times), -1, -1)
