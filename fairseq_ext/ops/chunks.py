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
"""The least rows of a chunk on a CPU."""
GPU_BYTES = 2**29
"""The memory that a chunk may take on a GPU, unless the weight trains and is larger."""

_ALIGNMENT = 64  # A GPU's fastest products and widest loads need aligned rows.
_ALIGNED_ENOUGH = 16  # A vocabulary that is a multiple of this is not worth a padded copy.
_FP16_TOP_EXPONENT = 15
_SINGLE_BYTES = 4


def working_dtype(weight: Tensor) -> torch.dtype:
    """Return the precision of a product with `weight`, in or out of autocast."""
    device = weight.device.type
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


class ChunkedLayer:
    """`features @ weight.T`, of [rows, width] and [words, width], and the gradients of both.

    fp16 has nothing below 6e-8, which a rare word's gradient is, and the caller's loss scale is not
    known yet. So a gradient of logits must be multiplied by `scale` before it is rounded. That is
    as large as `largest`, a bound on its entries, allows. It is divided out in single precision.
    """

    def __init__(
        self, features: Tensor, weight: Tensor, *, with_gradient: bool, largest: float
    ) -> None:
        dtype = working_dtype(weight)
        self.words = len(weight)
        self.sum_dtype = at_least_single(dtype)
        self.scale = 1.0
        if dtype == torch.float16:
            self.scale = 2.0 ** math.floor(_FP16_TOP_EXPONENT - math.log2(largest))

        self._input_dtypes = (features.dtype, weight.dtype)
        self._features = features.to(dtype)
        self._weight = weight.to(dtype)
        if weight.is_cuda and self.words % _ALIGNED_ENOUGH:
            missing_rows = -self.words % _ALIGNMENT
            self._weight = F.pad(self._weight, (0, 0, 0, missing_rows))

        self._is_frozen = not weight.requires_grad
        self._weight_gradient: Tensor | None = None
        self._feature_gradient: Tensor | None = None
        if with_gradient:
            self._feature_gradient = torch.zeros_like(features, dtype=self.sum_dtype)
            self._feature_operand = self._features.to(operand_dtype(self._features))
            self._weight_operand = self._weight.to(operand_dtype(self._weight))

    def chunks(self, row_bytes: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Yield some rows at a time, and their [chunk, at least words] logits.

        The columns past `words` are 0. The loss needs `row_bytes` for each row, beside its logits.
        """
        size = self._chunk_size(row_bytes)
        logits = None
        for start in range(0, len(self._features), size):
            rows = slice(start, start + size)
            logits = self.logits(rows, spare=logits)
            yield rows, logits
            if prefers_onednn(self._weight):  # It cannot write into the old chunk.
                logits = None

    def _chunk_size(self, row_bytes: int) -> int:
        weight = self._weight
        if weight.is_cpu:  # A chunk about as large as the weight keeps the products efficient.
            return max(CPU_ROWS, weight.size(1))
        rows = len(self._features)
        all_bytes = rows * (len(weight) * weight.element_size() + row_bytes)
        chunk_bytes = GPU_BYTES
        if not self._is_frozen:  # Each chunk costs a pass over the weight's gradient.
            chunk_bytes = max(GPU_BYTES, _SINGLE_BYTES * weight.numel())
        chunk_count = max(math.ceil(all_bytes / chunk_bytes), 1)
        aligned_blocks = max(math.ceil(rows / chunk_count / _ALIGNMENT), 1)
        return aligned_blocks * _ALIGNMENT

    def logits(self, rows: slice, spare: Tensor | None = None) -> Tensor:
        """Return the logits of some rows. `spare` is an earlier result that may be overwritten."""
        return linear(self._features[rows], self._weight, spare)

    def add_gradient(self, rows: slice, gradient: Tensor) -> None:
        """Carry the gradient of a chunk's logits back to the features and the weight.

        `gradient` is laid out like those logits, and multiplied by `scale`.
        """
        assert self._feature_gradient is not None
        features = self._feature_operand[rows]
        weight = self._weight_operand
        gradient = gradient.to(weight.dtype)
        if prefers_onednn(weight):
            self._feature_gradient[rows] = linear(gradient, weight.T)
        else:
            wide_product(gradient, weight, self._feature_gradient[rows])
        if not self._is_frozen:
            self._add_weight_gradient(features, gradient)

    def _add_weight_gradient(self, features: Tensor, gradient: Tensor) -> None:
        if not prefers_onednn(self._weight_operand):
            self._weight_gradient = wide_product(gradient.T, features, self._weight_gradient)
            return
        # Transposed, since oneDNN would otherwise copy the chunk.
        part = linear(features.T, gradient.T).T
        if self._weight_gradient is None:
            self._weight_gradient = part
        else:
            self._weight_gradient.add_(part)

    def save_gradients(self, ctx: Any) -> None:
        """Keep the gradients in an autograd function's context, for `saved_gradients`."""
        if self._feature_gradient is None:
            return
        weight_gradient = self._weight_gradient
        if weight_gradient is None and not self._is_frozen:  # There were no rows.
            weight_gradient = torch.zeros_like(self._weight)
        if weight_gradient is not None:
            weight_gradient = weight_gradient[: self.words]
        ctx.save_for_backward(self._feature_gradient, weight_gradient)
        ctx.scale = self.scale
        ctx.input_dtypes = self._input_dtypes


def saved_gradients(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of the features and of the weight, given that of the loss itself.

    `ctx` has them from `ChunkedLayer.save_gradients`. A frozen weight has None.
    """
    feature_gradient, weight_gradient = ctx.saved_tensors
    feature_dtype, weight_dtype = ctx.input_dtypes
    factor = loss_gradient / ctx.scale
    if factor.is_cpu and factor == 1:
        return feature_gradient, weight_gradient
    feature_gradient = _multiply_into(feature_dtype, feature_gradient, factor)
    if weight_gradient is not None:
        weight_gradient = _multiply_into(weight_dtype, weight_gradient, factor)
    return feature_gradient, weight_gradient


def _multiply_into(dtype: torch.dtype, values: Tensor, factor: Tensor) -> Tensor:
    """Multiply in the values' own precision and round to `dtype`, in one pass."""
    return torch.mul(values, factor, out=torch.empty_like(values, dtype=dtype))
