"""Matrix products outside autograd: through oneDNN, or from half into single precision.

For single precision torch calls MKL, which leaves AVX-512 unused on AMD's processors, and so runs
at half of oneDNN's speed there. On all others, MKL is the faster for large products. The two round
differently, so a choice by timing would change the results from run to run.
"""

import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# These calls are private to torch. Without them, the products take torch's own path.
_AVAILABLE = (
    platform.machine() in ("x86_64", "AMD64")
    and torch.backends.mkldnn.is_available()
    and all(hasattr(torch.ops.mkldnn, op) for op in ("_linear_pointwise", "_reorder_linear_weight"))
)
_CPU_INFO = Path("/proc/cpuinfo")
_MKL_IS_SLOW = (
    _CPU_INFO.exists()
    and b"AuthenticAMD" in _CPU_INFO.read_bytes()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_EXPECTED_ROWS = 64  # oneDNN lays a weight out for products with about so many rows.
_KEPT_KERNELS = 96


def limit_kernel_cache() -> None:
    """Have oneDNN keep few kernels, unless the user has said how many, or it has already run.

    It makes one for each shape. With texts of every length, its default of 1,024 takes gigabytes.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KEPT_KERNELS))


def has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Emulating them is slower than single precision."""
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return is_supported is not None and is_supported()


def suits_onednn(values: Tensor) -> bool:
    """Whether oneDNN can multiply these values."""
    return _AVAILABLE and values.device.type == "cpu" and values.dtype == torch.float32


def can_pack(weight: Tensor) -> bool:
    """Whether `packed_linear` speeds up products with this weight, in its own precision."""
    if weight.dtype == torch.bfloat16:
        return _AVAILABLE and weight.is_cpu and has_bfloat16()
    return suits_onednn(weight)


def prefers_onednn(values: Tensor) -> bool:
    """Whether oneDNN is the faster for large products with these values, if not packed."""
    return _MKL_IS_SLOW and suits_onednn(values)


def linear(x: Tensor, weight: Tensor, spare: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T`: [rows, width] and [outputs, width] -> [rows, outputs].

    `spare` is an earlier result, of at least as many rows, that may be overwritten. On a CPU, fresh
    memory for a large result can cost as much as the product.
    """
    if prefers_onednn(weight):
        # The last three arguments name an activation to fuse, its numbers and its algorithm.
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    if spare is None:
        return x @ weight.T
    return torch.mm(x, weight.T, out=spare[: len(x)])


def packed_linear(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """Return a linear layer whose weight is laid out once, for many products in `dtype`.

    oneDNN refuses half precision on many CPUs, so there the weight is only converted.
    """
    weight = weight.detach().to(dtype)
    bias = None if bias is None else bias.detach().to(dtype)
    if not can_pack(weight):
        return lambda x: torch.nn.functional.linear(x.to(dtype), weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _EXPECTED_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x.to(dtype), packed, bias, "none", [], "")


def operand_dtype(values: Tensor) -> torch.dtype:
    """Return the precision in which `wide_product` needs these values.

    A product in fp16 itself could overflow.
    """
    if values.dtype == torch.float16 and not _has_wide_output(values):
        return torch.float32
    return values.dtype


def wide_product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """Return `left @ right` in at least single precision, added in place to any `total`."""
    if left.element_size() >= torch.float32.itemsize:
        return left @ right if total is None else total.addmm_(left, right)
    if not _has_wide_output(left):
        return (left @ right).float() if total is None else total.add_(left @ right)
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def _has_wide_output(values: Tensor) -> bool:
    """Whether a product of these half-precision values can come out in single precision."""
    return values.is_cuda and _takes_out_dtype(values.device, values.dtype)


@cache
def _takes_out_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether products take `out_dtype`, which came with torch 2.8, and give the right result."""
    size = 8
    ones = torch.ones(size, size, device=device, dtype=dtype)
    try:
        total = torch.mm(ones, ones, out_dtype=torch.float32)
        torch.addmm(total, ones, ones, out_dtype=torch.float32, out=total)
    except (TypeError, RuntimeError):
        return False
    return bool((total == 2 * size).all())
