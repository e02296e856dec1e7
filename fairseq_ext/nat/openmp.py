"""Keeping PyTorch's CPU threads usable in a forked child.

GNU's OpenMP keeps its idle threads. A child has none of them, and waits for them for ever in its
first parallel operation.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache, partial

import torch

_SOFT_PAUSE = 1


@cache
def prepare_for_forks() -> None:
    """Have OpenMP end its idle threads before each fork. Both processes start new ones at need.

    Where OpenMP is too old for that, a child keeps to one thread, as a `DataLoader`'s does.
    """
    if not hasattr(os, "register_at_fork"):
        return
    pause = _find_pause()
    if pause:
        os.register_at_fork(before=partial(pause, _SOFT_PAUSE))
    else:
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def _find_pause() -> Callable[[int], int] | None:
    """Find OpenMP 5's function among the libraries that PyTorch itself is linked to."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
