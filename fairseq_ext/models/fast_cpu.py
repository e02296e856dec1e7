"""`--fast-cpu`: bfloat16 matrix products, cheap dropout and reused memory."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_attention = F.scaled_dot_product_attention


class ByteDropout(FairseqDropout):
    """Dropout that spends one random byte on a value, so its rate is rounded to 1/256."""

    def forward(self, x: Tensor, inplace: bool = False) -> Tensor:
        dropped = round(self.p * 256)
        if not (self.training and 0 < dropped < 256):
            return super().forward(x, inplace)
        words = torch.empty((x.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
        kept = words.view(torch.uint8)[: x.numel()].view(x.shape).ge_(dropped)
        return x * kept.to(x.dtype) * (256 / (256 - dropped))


def has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Emulating them is slower than single precision."""
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def fast_cpu(model: nn.Module, enabled: bool) -> Iterator[None]:
    """The context for a forward pass. It does nothing on a GPU or in half precision."""
    parameter = next(model.parameters())
    if not enabled or parameter.device.type != "cpu" or parameter.dtype != torch.float32:
        yield
        return
    _keep_freed_memory()
    for module in model.modules():
        if type(module) is FairseqDropout:
            module.__class__ = ByteDropout
    F.scaled_dot_product_attention = _single_precision_attention  # type: ignore[assignment]
    try:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16()):
            yield
    finally:
        F.scaled_dot_product_attention = _attention


def _single_precision_attention(*args: Any, **kwargs: Any) -> Tensor:
    """On short rows, the backward pass of torch's bfloat16 kernel is several times slower."""
    if not torch.is_grad_enabled():
        return _attention(*args, **kwargs)
    args = tuple(a.float() if torch.is_tensor(a) and a.is_floating_point() else a for a in args)
    with torch.autocast("cpu", enabled=False):
        return _attention(*args, **kwargs)


@cache
def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, which must then zero the next one's pages.

    Those over 32 MB are still returned: on the heap they leave holes, and it grows at every update.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
