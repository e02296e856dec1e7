"""CUDA graphs: a function's kernels, recorded once for each shape and then launched as one."""

import gc
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fairseq_ext.gpu.guard import TOLERANCES, relative_difference

_Entry = TypeVar("_Entry")
Work = Callable[[], Sequence[Tensor]]

MOST_GRAPHS = 128
MEMORY_SHARE = 1 / 8
"""Of the card's memory, for the graphs of one model."""

# The second is torch's name before 2.8.
_END_ALLOCATING = ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool")

# A process can capture only one graph at a time, and graphs that share memory must take turns.
_turn = threading.RLock()


def bucket_size(size: int, step: int = 1) -> int:
    """Round a size up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, times `step`."""
    units = max(math.ceil(size / step), 1)
    # Those are the numbers with at most two leading binary digits, and zeros after them.
    grain = 2 ** max(units.bit_length() - 2, 0)
    return math.ceil(units / grain) * grain * step


@contextmanager
def writable_no_grad() -> Iterator[None]:
    """Switch off gradients and inference mode, for buffers that are kept.

    One that was made in inference mode would be read-only outside it.
    """
    with torch.inference_mode(mode=False), torch.no_grad():
        yield


class Graphs(Generic[_Entry]):
    """The graphs of one model.

    They share their working memory, so a replay spoils what the others returned. Once they are too
    many or too large, the next new shape starts the set afresh.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._most_bytes = MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._clear()

    def _clear(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._bytes = 0

    @contextmanager
    def using(self, key: Hashable, build: Callable[[], _Entry]) -> Iterator[_Entry]:
        """Lend the buffers and the replay that `build` has made for this key, or makes now.

        The results of a replay must be read within the block.
        """
        with _turn, writable_no_grad(), torch.cuda.device(self._device):
            try:
                if key not in self._entries:
                    if len(self._entries) >= MOST_GRAPHS or self._bytes > self._most_bytes:
                        self._clear()
                    self._entries[key] = build()
                yield self._entries[key]
            except BaseException:
                self._clear()  # The plain path may need the memory.
                raise

    def capture(self, work: Work, state: Sequence[Tensor] = ()) -> Work:
        """Record `work`, and give a function that replays it and returns the same tensors.

        `work` may write to `state` alone, which is left as it was. A trial replay must give what
        `work` itself gives.
        """
        initial_state = [tensor.clone() for tensor in state]

        def restore() -> None:
            for tensor, value in zip(state, initial_state, strict=True):
                tensor.copy_(value)

        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream), _uncached_casts():
                # This also lets libraries set themselves up.
                expected = [tensor.clone() for tensor in (*work(), *state)]
                restore()
                results = self._record(graph, work)
        finally:
            main.wait_stream(self._stream)
        self._bytes += sum(tensor.nbytes for tensor in state)

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return results

        replayed = [*replay(), *state]
        pairs = zip(replayed, expected, strict=True)
        is_same = all(_is_close(found, wanted) for found, wanted in pairs)
        restore()
        if not is_same:
            raise RuntimeError("a replayed graph gave other results than its own code")
        return replay

    def _record(self, graph: torch.cuda.CUDAGraph, work: Work) -> Sequence[Tensor]:
        try:
            with _no_garbage_collection(), self._capturing(graph, self._pool):
                before = torch.cuda.memory_reserved(self._device)
                results = work()
        except Exception:
            self._leave_capture_mode()
            raise
        self._bytes += torch.cuda.memory_reserved(self._device) - before
        return results

    def _capturing(
        self, graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE | None"
    ) -> torch.cuda.graph:
        # With `thread_local`, fairseq's data loader may go on pinning memory.
        return torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")

    def _leave_capture_mode(self) -> None:
        """Release the allocator and the random generator, which a broken capture leaves in it."""
        # This call is private; without it, freed memory stays reserved.
        for name in _END_ALLOCATING:
            if hasattr(torch._C, name):
                with suppress(Exception):
                    getattr(torch._C, name)(torch.cuda.current_device(), self._pool)
                break
        # A capture that succeeds releases the generator.
        with suppress(Exception), self._capturing(torch.cuda.CUDAGraph(), pool=None):
            torch.zeros(1, device=self._device)


def _is_close(replayed: Tensor, expected: Tensor) -> bool:
    if expected.dtype not in TOLERANCES:
        return torch.equal(replayed, expected)
    gap = relative_difference(replayed, expected, finite_only=True)
    return gap <= TOLERANCES[expected.dtype]


def _uncached_casts() -> torch.autocast:
    """Switch autocast's cache off. It frees cast weights that a graph would go on reading."""
    dtype = torch.get_autocast_dtype("cuda")
    enabled = torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", dtype, enabled, cache_enabled=False)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the collector, since freeing an old graph in the middle of a capture breaks it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
