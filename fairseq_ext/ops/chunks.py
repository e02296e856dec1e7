"""An output layer that is taken some rows at a time, so that its logits never exist whole.

A loss turns each chunk of logits into their gradient at once, during the forward pass.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.ops.loss_kernel import at_least_single
from fairseq_ext.ops.products import linear, operand_dtype, prefers_onednn, wide_product

CPU_ROWS = 256
GPU_BYTES = 2**29
_ALIGNMENT = 64  # A GPU's fastest products and widest loads need aligned rows.


def working_dtype(weight: Tensor) -> torch.dtype:
    """The precision of a product with `weight`, in or out of autocast."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class ChunkedLayer:
    """`features @ weight.T`, of [rows, width] and [words, width], and the gradients of both.

    fp16 has nothing below 6e-8, which a rare word's gradient is, and the caller's loss scale is not
    known yet. So a gradient of logits must be multiplied by `scale` before it is rounded. That is
    as large as `largest`, a bound on its entries, allows. It is divided out in single precision.
    """

    def __init__(self, features: Tensor, weight: Tensor, train: bool, largest: float) -> None:
        narrow = working_dtype(weight)
        self.words = len(weight)
        self.wide = at_least_single(narrow)
        self.scale = 2.0 ** math.floor(15 - math.log2(largest)) if narrow == torch.float16 else 1.0
        self._dtypes = features.dtype, weight.dtype
        self._features = features.to(narrow)
        self._weight = weight.to(narrow)
        if weight.is_cuda and self.words % 16:
            self._weight = F.pad(self._weight, (0, 0, 0, -self.words % _ALIGNMENT))
        self._weight_gradient: Tensor | None = None
        self._is_frozen = not weight.requires_grad
        self._feature_gradient = torch.zeros_like(features, dtype=self.wide) if train else None
        if train:
            self._operands = [x.to(operand_dtype(x)) for x in (self._features, self._weight)]

    def chunks(self, row_bytes: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Some rows, and their logits [chunk, at least words]. The columns past `words` are 0.

        The loss needs `row_bytes` for each row, beside its logits.
        """
        weight = self._weight
        total = len(self._features)
        logits = None
        if weight.is_cpu:  # A chunk about as large as the weight keeps the products efficient.
            step = max(CPU_ROWS, weight.size(1))
        else:  # Each chunk costs a pass over the weight's gradient, so they are few and even.
            size = total * (len(weight) * weight.element_size() + row_bytes)
            parts = max(math.ceil(size / max(GPU_BYTES, 4 * weight.numel())), 1)
            step = max(math.ceil(total / parts / _ALIGNMENT), 1) * _ALIGNMENT
        for start in range(0, total, step):
            rows = slice(start, start + step)
            logits = self.logits(rows, logits)
            yield rows, logits
            if prefers_onednn(weight):  # It cannot write into the old chunk.
                logits = None

    def logits(self, rows: slice, spare: Tensor | None = None) -> Tensor:
        return linear(self._features[rows], self._weight, spare)

    def add_gradient(self, rows: slice, gradient: Tensor) -> None:
        """`gradient` is laid out like the chunk's logits, and multiplied by `scale`."""
        assert self._feature_gradient is not None
        (features, weight), total = self._operands, self._weight_gradient
        features = features[rows]
        gradient = gradient.to(weight.dtype)
        if prefers_onednn(weight):
            self._feature_gradient[rows] = linear(gradient, weight.T)
        else:
            wide_product(gradient, weight, self._feature_gradient[rows])
        if self._is_frozen:
            return
        if prefers_onednn(weight):  # Transposed, since it would otherwise copy the chunk.
            part = linear(features.T, gradient.T).T
            self._weight_gradient = part if total is None else total.add_(part)
        else:
            self._weight_gradient = wide_product(gradient.T, features, total)

    def save(self, ctx: Any) -> None:
        """Keep the gradients in an autograd function's context, for `saved_gradients`."""
        if self._feature_gradient is not None:
            total = self._weight_gradient
            if total is None and not self._is_frozen:
                total = torch.zeros_like(self._weight)
            total = None if total is None else total[: self.words]
            ctx.save_for_backward(self._feature_gradient, total)
            ctx.scale = self.scale
            ctx.dtypes = self._dtypes


def saved_gradients(ctx: Any, scale: Tensor) -> list[Tensor | None]:
    """Those of the features and of the weight, where the loss itself has the gradient `scale`."""
    scale = scale / ctx.scale
    if scale.is_cpu and scale == 1:
        return list(ctx.saved_tensors)
    return [
        None
        if gradient is None
        else torch.mul(gradient, scale, out=torch.empty_like(gradient, dtype=dtype))
        for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
    ]
