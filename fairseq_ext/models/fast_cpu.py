"""`--fast-cpu`: bfloat16 matrix products and cheap dropout, for running without a GPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from fairseq.modules import FairseqDropout
from torch import Tensor, nn


class ByteDropout(FairseqDropout):
    """Dropout that spends one random byte on a value, so its rate is rounded to 1/256."""

    def forward(self, x: Tensor, inplace: bool = False) -> Tensor:
        dropped = round(self.p * 256)
        if not (self.training and 0 < dropped < 256):
            return super().forward(x, inplace)
        words = torch.empty((x.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
        kept = words.view(torch.uint8)[: x.numel()].view(x.shape).ge_(dropped)
        return x * kept.to(x.dtype) * (256 / (256 - dropped))


def fast_cpu(model: nn.Module, enabled: bool) -> AbstractContextManager[Any]:
    """The context for a forward pass. It does nothing on a GPU or in half precision."""
    parameter = next(model.parameters())
    if not enabled or parameter.device.type != "cpu" or parameter.dtype != torch.float32:
        return nullcontext()
    for module in model.modules():
        if type(module) is FairseqDropout:
            module.__class__ = ByteDropout
    # Emulated bfloat16 is slower than single precision.
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())
