"""CUDA graphs: a function's kernels, recorded once for each shape and then launched as one."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fairseq_ext.gpu.guard import TOLERANCES, difference

_Entry = TypeVar("_Entry")
Work = Callable[[], Sequence[Tensor]]

MOST_GRAPHS = 128
MEMORY_SHARE = 1 / 8
"""Of the card's memory, for the graphs of one model."""

# The second is torch's name before 2.8.
_END_ALLOCATING = ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool")

# A process can capture only one graph at a time, and graphs that share memory must take turns.
_turn = threading.RLock()


def bucket(size: int, step: int = 1) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, times `step`."""
    units = max(-(-size // step), 1)
    grain = 1 << max(units.bit_length() - 2, 0)
    return -(-units // grain) * grain * step


@contextmanager
def lasting() -> Iterator[None]:
    """No gradients, for buffers that are kept. One made in inference mode would be read-only."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Graphs(Generic[_Entry]):
    """The graphs of one model. They share their working memory, so a replay spoils what the others
    returned. Once they are too many or too large, the next new shape starts the set afresh."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._limit = MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._clear()

    def _clear(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._bytes = 0

    @contextmanager
    def using(self, key: Hashable, build: Callable[[], _Entry]) -> Iterator[_Entry]:
        """The buffers and replay that `build` made for this key. Read its results in the block."""
        with _turn, lasting(), torch.cuda.device(self._device):
            try:
                if key not in self._entries:
                    if len(self._entries) >= MOST_GRAPHS or self._bytes > self._limit:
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
        start = [tensor.clone() for tensor in state]

        def restore() -> None:
            for tensor, value in zip(state, start, strict=True):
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

        is_same = all(map(_same, (*replay(), *state), expected))
        restore()
        if not is_same:
            raise RuntimeError("a replayed graph gave other results than its own code")
        return replay

    def _record(self, graph: Any, work: Work) -> Sequence[Tensor]:
        # With `thread_local`, fairseq's data loader may go on pinning memory.
        options: Any = {"stream": self._stream, "capture_error_mode": "thread_local"}
        try:
            with _no_collection(), torch.cuda.graph(graph, self._pool, **options):
                before = torch.cuda.memory_reserved(self._device)
                results = work()
        except Exception:
            # A broken capture leaves the random generator and the allocator in capture mode. The
            # call that releases the allocator is private; without it, freed memory stays reserved.
            with suppress(Exception):
                name = next(name for name in _END_ALLOCATING if hasattr(torch._C, name))
                getattr(torch._C, name)(torch.cuda.current_device(), self._pool)
            with suppress(Exception), torch.cuda.graph(torch.cuda.CUDAGraph(), **options):
                torch.zeros(1, device=self._device)
            raise
        self._bytes += torch.cuda.memory_reserved(self._device) - before
        return results


def _same(replayed: Tensor, expected: Tensor) -> bool:
    if expected.dtype not in TOLERANCES:
        return torch.equal(replayed, expected)
    return difference(replayed, expected, finite_only=True) <= TOLERANCES[expected.dtype]


def _uncached_casts() -> torch.autocast:
    """Autocast frees the weights that it has cached, and a graph would go on reading them."""
    dtype = torch.get_autocast_dtype("cuda")
    enabled = torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", dtype, enabled, cache_enabled=False)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph in the middle of a capture would break it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
