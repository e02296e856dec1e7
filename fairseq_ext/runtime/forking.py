"""Surviving a fork, as under gunicorn's `--preload` or in a pool of `multiprocessing`.

A child has only the thread that forked it. A lock that another thread held stays locked for ever,
and whatever waits for another thread to end never returns.
"""

# These two take locks of their own before a fork, which a translation needs in order to finish.
# Hooks run in the reverse order of their registration, so theirs must be registered before ours.
import concurrent.futures.thread  # noqa: F401
import ctypes
import logging  # noqa: F401
import os
import threading
import weakref
from contextlib import ContextDecorator
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class _ForkDelay(ContextDecorator):
    """A context that any number of threads may be in. A fork waits until the others have left."""

    def __init__(self) -> None:
        self.generation = 0
        """The forks that lie between the first process and this one."""
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forkers: set[int] = set()

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self._forkers and thread not in self._inside:
                self._changed.wait()
            self._inside.append(thread)

    def __exit__(self, *_error: object) -> None:
        with self._changed:
            self._inside.remove(threading.get_ident())
            if self._forkers:
                self._changed.notify_all()

    def before_fork(self) -> None:
        forker = threading.get_ident()
        with self._changed:
            self._forkers.add(forker)
            while any(thread != forker for thread in self._inside):
                self._changed.wait()

    def resume_parent(self) -> None:
        with self._changed:
            self._forkers.discard(threading.get_ident())
            self._changed.notify_all()

    def start_child(self) -> None:
        self.generation += 1
        self._changed = threading.Condition()
        self._inside = [thread for thread in self._inside if thread == threading.get_ident()]
        self._forkers = set()


delaying_forks = _ForkDelay()
"""For work that takes locks, ours or a library's. It must not yield, or call the user's code."""

if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(
        before=delaying_forks.before_fork,
        after_in_parent=delaying_forks.resume_parent,
        after_in_child=delaying_forks.start_child,
    )


class ProcessBound(Generic[_Value]):
    """Holds a value that has threads of its own, and so belongs to the process that made it.

    A forked child never frees the value, since that would wait for those threads.
    """

    def __init__(self, value: _Value) -> None:
        self.value = value
        self._owner = _this_process()
        weakref.finalize(self, _keep_if_inherited, value, self._owner)

    @property
    def is_inherited(self) -> bool:
        return self._owner != _this_process()


def _this_process() -> tuple[int, int]:
    """Identify this process. Its id alone could be that of an ancestor that has ended."""
    return os.getpid(), delaying_forks.generation


def _keep_if_inherited(value: object, owner: tuple[int, int]) -> None:
    if owner != _this_process():
        # A reference from Python would not do, since the interpreter drops those as it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
