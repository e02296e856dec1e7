"""Keeping cuDNN out of attention.

On the newest cards PyTorch prefers it in half precision. It builds a plan for each new shape, and
decoding brings a new shape at every step. Some versions also decode wrongly with it
(pytorch#193893).
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class _Switch:
    """PyTorch has one for the whole process, so only the last thread to leave may restore it."""

    users: int = 0
    was_on: bool = False


_lock = threading.Lock()
_switch = _Switch()


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Switch cuDNN's attention off for a while. The other backends stay as the user set them."""
    with _lock:
        if _switch.users == 0:
            _switch.was_on = torch.backends.cuda.cudnn_sdp_enabled()
            torch.backends.cuda.enable_cudnn_sdp(enabled=False)
        _switch.users += 1
    try:
        yield
    finally:
        with _lock:
            _switch.users -= 1
            if _switch.users == 0:
                torch.backends.cuda.enable_cudnn_sdp(_switch.was_on)


@without_cudnn_attention()
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
) -> Tensor:
    """Run `scaled_dot_product_attention` without cuDNN, on [batch, heads, time, head width]."""
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal)
