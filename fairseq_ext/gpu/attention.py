"""Keeping cuDNN out of attention.

On the newest cards PyTorch prefers it in half precision. It builds a plan for each new shape, and
decoding brings a new shape at every step. Some versions also decode wrongly with it
(pytorch#193893).
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

# PyTorch's switch is one for the whole process, so only the last thread to leave may restore it.
_lock = threading.Lock()
_state = SimpleNamespace(users=0, was_on=False)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """The other backends stay as the user has set them."""
    with _lock:
        if not _state.users:
            _state.was_on = torch.backends.cuda.cudnn_sdp_enabled()
            torch.backends.cuda.enable_cudnn_sdp(False)
        _state.users += 1
    try:
        yield
    finally:
        with _lock:
            _state.users -= 1
            if not _state.users:
                torch.backends.cuda.enable_cudnn_sdp(_state.was_on)


@without_cudnn_attention()
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, of [batch, heads, time, head width] tensors."""
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal)
