"""`--fast-cpu`: bfloat16 matrix products, cheap dropout and reused memory."""

import ctypes
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.modules import FairseqDropout
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fairseq_ext.ops.products import has_bfloat16

_BYTE_VALUES = 256
_INT64_MIN = -(2**63)

# Options of glibc's `mallopt`, and our values for them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_NEVER_TRIM = -1
_LARGEST_KEPT_BYTES = 2**25

_redispatch = getattr(torch.overrides, "redispatch_function", None)


class ByteDropout(FairseqDropout):
    """Dropout that spends one random byte on a value, so its rate is rounded to 1/256."""

    def forward(self, x: Tensor, inplace: bool = False) -> Tensor:
        dropped = round(self.p * _BYTE_VALUES)  # A value goes if its byte is below this.
        if not (self.training and 0 < dropped < _BYTE_VALUES):
            return super().forward(x, inplace)
        draw_count = math.ceil(x.numel() / torch.int64.itemsize)
        draws = torch.empty(draw_count, dtype=torch.int64).random_(_INT64_MIN, None)
        random_bytes = draws.view(torch.uint8)[: x.numel()].view(x.shape)
        kept = random_bytes.ge_(dropped)
        scale = _BYTE_VALUES / (_BYTE_VALUES - dropped)
        return x * kept.to(x.dtype) * scale


@contextmanager
def fast_cpu(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Apply `--fast-cpu` to a forward pass. It does nothing on a GPU."""
    parameter = next(model.parameters())
    if not enabled or parameter.device.type != "cpu":
        yield
        return
    _keep_freed_memory()
    if parameter.dtype != torch.float32:
        yield
        return
    _use_byte_dropout(model)
    if not has_bfloat16():
        yield
        return
    with torch.autocast("cpu", torch.bfloat16), SinglePrecisionAttention():
        yield


def _use_byte_dropout(model: nn.Module) -> None:
    """Put `ByteDropout` in the place of each stock dropout.

    The new modules stay, since --checkpoint-activations runs them again in the backward pass.
    """
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is FairseqDropout:
                dropout = ByteDropout(child.p, child.module_name)
                setattr(parent, name, dropout.train(child.training))


class SinglePrecisionAttention(TorchFunctionMode):
    """Runs attention in single precision where it needs a gradient.

    On short rows, the backward pass of torch's bfloat16 kernel is several times slower.

    A mode holds for its own thread and `with` block alone. A torch without `redispatch_function`
    cannot look into stock fairseq's attention, which then keeps the slower kernel.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.multi_head_attention_forward and _redispatch:
            with self:
                return _redispatch(func, types, args, kwargs)
        if kwargs is None:
            kwargs = {}
        if func is F.scaled_dot_product_attention and torch.is_grad_enabled():
            widened = [_in_single_precision(argument) for argument in args]
            with torch.autocast("cpu", enabled=False):
                return func(*widened, **kwargs)
        return func(*args, **kwargs)


def _in_single_precision(argument: object) -> object:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.float()
    return argument


def return_freed_memory() -> None:
    """Have glibc give the system what it has kept of freed tensors, for another process to use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _keep_freed_memory() -> None:
    """Have glibc keep the memory of freed tensors.

    It would return each large one to the system, which must then zero the next one's pages.
    Those over 32 MB are still returned: on the heap they leave holes, and it grows at every update.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
