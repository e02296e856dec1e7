"""`--fast-cpu`: bfloat16 matrix products, cheap dropout and reused memory."""

import ctypes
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

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class ByteDropout(FairseqDropout):
    """Dropout that spends one random byte on a value, so its rate is rounded to 1/256."""

    def forward(self, x: Tensor, inplace: bool = False) -> Tensor:
        dropped = round(self.p * 256)
        if not (self.training and 0 < dropped < 256):
            return super().forward(x, inplace)
        words = torch.empty((x.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
        kept = words.view(torch.uint8)[: x.numel()].view(x.shape).ge_(dropped)
        return x * kept.to(x.dtype) * (256 / (256 - dropped))


@contextmanager
def fast_cpu(model: nn.Module, enabled: bool) -> Iterator[None]:
    """The context for a forward pass. It does nothing on a GPU or in half precision."""
    parameter = next(model.parameters())
    if not enabled or parameter.device.type != "cpu" or parameter.dtype != torch.float32:
        yield
        return
    _keep_freed_memory()
    _use_byte_dropout(model)
    if not has_bfloat16():
        yield
        return
    with torch.autocast("cpu", torch.bfloat16), _SinglePrecisionAttention():
        yield


def _use_byte_dropout(model: nn.Module) -> None:
    """The new modules stay, since --checkpoint-activations runs them again in the backward pass."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is FairseqDropout:
                setattr(parent, name, ByteDropout(child.p, child.module_name).train(child.training))


class _SinglePrecisionAttention(TorchFunctionMode):
    """On short rows, the backward pass of torch's bfloat16 kernel is several times slower.

    A mode holds for its own thread and `with` block alone. A torch without `redispatch_function`
    cannot look into stock fairseq's attention, which then keeps the slower kernel.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.multi_head_attention_forward and _redispatch:
            with self:
                return _redispatch(func, types, args, kwargs)
        if func is F.scaled_dot_product_attention and torch.is_grad_enabled():
            args = [a.float() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
            with torch.autocast("cpu", enabled=False):
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


@cache
def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, which must then zero the next one's pages.

    Those over 32 MB are still returned: on the heap they leave holes, and it grows at every update.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
