"""The GPU that the tests run on: the real one if there is one, and else the simulator."""

import contextlib
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from fairseq_ext.gpu.graphs import Graphs
from tests.gpu.simulator import is_launch, new_tensors, simulated_gpu, tensors_in

IS_REAL = torch.cuda.is_available()
_simulators = []


@contextlib.contextmanager
def on_gpu():
    """Within this, "cuda" is a device."""
    with contextlib.ExitStack() as stack:
        if not IS_REAL:
            _simulators.append(stack.enter_context(simulated_gpu()))
            stack.callback(_simulators.pop)
        yield


@contextlib.contextmanager
def same_draws():
    """`torch.rand` gives each place the same number, whatever the device and the shape."""
    table = torch.rand(256, 256, generator=torch.Generator().manual_seed(0))

    def rand(*shape, device=None):
        shape = shape if isinstance(shape[0], int) else shape[0]
        part = table[0, : shape[0]] if len(shape) == 1 else table[: shape[0], : shape[1]]
        return part.clone().to(device or "cpu", non_blocking=True)

    with mock.patch.object(torch, "rand", rand):
        yield


@contextlib.contextmanager
def counting():
    """Afterwards, the result has the block's number of `launches` and the lines of its `waits`."""
    seen = SimpleNamespace(launches=0, waits=[])
    if IS_REAL:
        yield from _count_on_card(seen)
        return
    simulator = _simulators[-1]
    launches = simulator.launches
    waits = len(simulator.waits)
    yield seen
    seen.launches = simulator.launches - launches
    seen.waits = simulator.waits[waits:]


def _count_on_card(seen):
    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            on_card = any(tensor.is_cuda for tensor in tensors_in(args, result))
            seen.launches += on_card and is_launch(operation, new_tensors(result, args, kwargs))
            return result

    def counted(kind, name):
        stock = getattr(kind, name)

        def launch(*args, **kwargs):
            seen.launches += 1
            return stock(*args, **kwargs)

        return mock.patch.object(kind, name, launch)

    with (
        warnings.catch_warnings(record=True) as caught,
        counted(torch.cuda.CUDAGraph, "replay"),
        counted(JITFunction, "run"),
        Launches(),
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = (w for w in caught if "called a synchronizing" in str(w.message))
    seen.waits = [f"{w.filename}:{w.lineno}" for w in waits]


def watching_captures():
    return mock.patch.object(Graphs, "capture", autospec=True, side_effect=Graphs.capture)
