"""Keeping PyTorch's CPU threads usable in a forked child.

GNU's OpenMP keeps its idle threads. A child has none of them, and waits for them for ever in its
first parallel operation.

A thread that ends takes a lock of MKL's, to hand its buffers back. That happens after `join` has
returned, also in each of its OpenMP threads. A child that is forked just then inherits the lock.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

from fairseq_ext.runtime.forking import delaying_forks

_SOFT_PAUSE = 1  # OpenMP's `omp_pause_soft`.
_BUSY_STATES = (b"R", b"D")  # Running, or in a wait that cannot be interrupted.
_LONGEST_WAIT = 1.0  # In seconds. Another library's threads may never rest.
_POLL_SECONDS = 0.001


@cache
def prepare_for_forks() -> None:
    """Have OpenMP end its idle threads before each fork. Both processes start new ones at need.

    Where OpenMP is too old for that, a child keeps to one thread, as a `DataLoader`'s does.
    """
    if not hasattr(os, "register_at_fork"):
        return
    os.register_at_fork(before=_wait_for_ending_threads)
    pause = _find_pause()
    if pause:
        os.register_at_fork(before=partial(pause, _SOFT_PAUSE))
    else:
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def _wait_for_ending_threads() -> None:
    """Wait for the translations under way, and then for the threads that they have left to end."""
    delaying_forks.before_fork()
    deadline = time.monotonic() + _LONGEST_WAIT
    while _has_busy_native_thread() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _has_busy_native_thread() -> bool:
    """Tell whether Linux is running a thread that is not, or no longer, one of Python's."""
    own = {str(thread.native_id) for thread in threading.enumerate()}
    own.add(str(threading.get_native_id()))
    try:
        for task in Path("/proc/self/task").glob("*"):
            if task.name in own:
                continue
            # The thread's state follows its name, which is in brackets and may hold any.
            _, _, after_name = (task / "stat").read_bytes().rpartition(b")")
            state = after_name.split()[0]
            if state in _BUSY_STATES:
                return True
    except OSError:  # One has just ended, and may have woken another.
        return True
    return False


def _find_pause() -> Callable[[int], int] | None:
    """Find OpenMP 5's function among the libraries that PyTorch itself is linked to."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
