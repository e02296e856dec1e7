"""A CPU that behaves as a GPU would, so that the GPU paths are tested everywhere.

A storage that was sent to "cuda" is only labelled so. Its tensors then claim that device, and may
be neither mixed with others nor given to numpy. A graph keeps the operations that it saw, with the
memory that they used, and repeats just those. Triton's kernels run in its interpreter.

Speed, memory, rounding and a card's own limits are beyond it.
"""

import contextlib
import traceback
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # It would look for real devices if it were imported later.
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

CARD = torch.device("cuda:0")
READ_BACK = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount")
READ_BACK += ("item", "is_nonzero", "allclose")  # In inference mode these come whole.
SHAPE_ONLY = ("view_as", "expand_as", "_has_compatible_shallow_copy_type", "__set__")


def tensors_in(*trees):
    """It runs several times an operation, for which torch's `tree_flatten` is too slow."""
    found = []
    for tree in trees:
        if isinstance(tree, torch.Tensor):
            found.append(tree)
        elif isinstance(tree, list | tuple):
            found += tensors_in(*tree)
        elif isinstance(tree, dict):
            found += tensors_in(*tree.values())
    return found


def labelled(tensor):
    return hasattr(tensor.untyped_storage(), "simulated")


def names_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def new_tensors(result, *inputs):
    old = {id(tensor.untyped_storage()) for tensor in tensors_in(inputs)}
    return [tensor for tensor in tensors_in(result) if id(tensor.untyped_storage()) not in old]


def is_launch(operation, made):
    """`made` are its `new_tensors`."""
    return bool(made or operation._schema.is_mutable) and "empty" not in operation.__name__


@contextlib.contextmanager
def unobserved():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class Simulator:
    """`launches` is a number, and `waits` lists the lines at which the host would have stopped."""

    def __init__(self):
        self.launches = 0
        self.waits = []
        self.recording = None
        self.on_card = False

    def wait(self):
        frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        outside = (f for f in frames if f.filename != __file__ and "/torch/" not in f.filename)
        place = "{0.filename}:{0.lineno}".format(next(outside))
        if self.recording:
            raise RuntimeError(f"a graph cannot capture the wait at {place}")
        self.waits.append(place)

    @contextlib.contextmanager
    def running(self, on_card):
        before = self.on_card
        self.on_card = on_card
        try:
            yield
        finally:
            self.on_card = before


class _Calls(TorchFunctionMode):
    """Where each call of torch's Python interface would run, and whether it may."""

    def __init__(self, simulator):
        super().__init__()
        self.simulator = simulator

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "__get__":
            facts = {"device": CARD, "is_cuda": True, "is_cpu": False}
            asked = getattr(function.__self__, "__name__", None)
            return facts[asked] if asked in facts and labelled(args[0]) else function(*args)
        if name in ("device", "_parse_to", "_shape_as_tensor"):
            found = function(*args, **kwargs)
            return (
                (CARD, *found[1:])
                if name == "_parse_to" and any(map(labelled, tensors_in(args)))
                else found
            )
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._transfer(name, *args, **kwargs)
        given = tensors_in(args, kwargs)
        on_card = any(map(labelled, given))
        if on_card and function is torch.Tensor.backward:
            return self._backward(args[0])
        if on_card:
            self._inspect(name, args, kwargs, given)
        if kwargs.get("device") is not None and names_card(kwargs["device"]):
            on_card = True
            kwargs["device"] = "cpu"
        elif kwargs.get("device") is not None:
            on_card = False
        with self.simulator.running(on_card):
            result = function(*args, **kwargs)
        if on_card and name in ("tensor", "new_tensor", "as_tensor"):
            self.simulator.wait()
            result.untyped_storage().simulated = True
        return result

    def _backward(self, loss):
        """Within this mode, which would otherwise be off for the Python of a backward pass."""
        with self.simulator.running(True), self:
            start = (loss,), (torch.ones_like(loss),)
            torch.autograd.graph._engine_run_backward(
                *start, False, False, (), allow_unreachable=True, accumulate_grad=True
            )

    def _transfer(self, name, tensor, *args, copy=False, **kwargs):
        was = labelled(tensor)
        dtype = None
        background = kwargs.get("non_blocking")
        now = name == "cuda"
        if name in ("to", "type_as"):
            now = was
            for target in (*args, kwargs.get("device"), kwargs.get("dtype")):
                if torch.is_tensor(target):
                    now = labelled(target)
                    dtype = target.dtype
                elif isinstance(target, torch.dtype):
                    dtype = target
                elif isinstance(target, bool):
                    background = target
                elif target is not None:
                    now = names_card(target)
        if now != was and (not background or self.simulator.recording):
            self.simulator.wait()
        with self.simulator.running(now):
            layout = kwargs.get("memory_format", torch.preserve_format)
            return tensor.to(dtype or tensor.dtype, copy=copy or now != was, memory_format=layout)

    def _inspect(self, name, args, kwargs, given):
        strangers = [t for t in given if not labelled(t) and t.dim() > 0 and t.numel() > 0]
        if name in ("numpy", "__array__"):
            raise TypeError("numpy cannot read a tensor on the card")
        if name in ("__getitem__", "__setitem__") and labelled(args[0]):
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            masks = [t for t in tensors_in(parts) if t.dtype == torch.bool]
            if (
                strangers
                or any(isinstance(part, list) for part in parts)
                or (masks and (name == "__getitem__" or torch.is_tensor(args[2])))
            ):
                self.simulator.wait()
        elif name == "copy_" and strangers:
            if self.simulator.recording or not kwargs.get("non_blocking"):
                self.simulator.wait()
        elif strangers and name not in SHAPE_ONLY:
            raise RuntimeError(f"{name} got tensors from both the card and the host")
        elif name == "tolist":
            self.simulator.wait()


class _Operations(TorchDispatchMode):
    """Labels what the card makes, counts its kernels, and records them for a graph."""

    def __init__(self, simulator):
        super().__init__()
        self.simulator = simulator

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        simulator = self.simulator
        kwargs = kwargs or {}
        if not simulator.on_card:
            return operation(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            given = tensors_in(args, kwargs)
            if operation.overloadpacket.__name__ in READ_BACK and any(map(labelled, given)):
                simulator.wait()
            if simulator.recording:
                result = simulator.recording.record(operation, args, kwargs)
            else:
                result = operation(*args, **kwargs)
            made = new_tensors(result, given)
            simulator.launches += not simulator.recording and is_launch(operation, made)
            for tensor in made:
                tensor.untyped_storage().simulated = True
        return result


class _Graph:
    def __init__(self, simulator):
        self._simulator = simulator
        self._steps = []
        self._before = {}
        self._made = {}

    def record(self, operation, args, kwargs):
        # An alias keeps to the memory that a parameter has now.
        fixed = tree_map_only(torch.Tensor, torch.ops.aten.alias.default, (args, kwargs))
        if operation._schema.is_mutable:
            for storage in (t.untyped_storage() for t in tensors_in(kwargs.get("out", args[0]))):
                if id(storage) not in self._before.keys() | self._made.keys():
                    self._before[id(storage)] = storage, storage.clone()
        result = operation(*args, **kwargs)
        new = new_tensors(result, args, kwargs)
        self._made |= {id(t.untyped_storage()): t.untyped_storage() for t in new}
        if is_launch(operation, new):
            self._steps.append((operation, *fixed, new))
        return result

    @contextlib.contextmanager
    def capturing(self):
        """A capture runs nothing. So its writes are undone, and its results are spoilt."""
        self._simulator.recording = self
        try:
            yield
        finally:
            self._simulator.recording = None
            with unobserved():
                for storage, content in self._before.values():
                    storage.copy_(content)
                for storage in self._made.values():
                    storage.fill_(255)

    def replay(self):
        self._simulator.launches += 1
        with unobserved(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, results in self._steps:
                values = tensors_in(operation(*args, **kwargs))
                for result, value in zip(results, values, strict=False):
                    result.copy_(value)


def _cuda_module(simulator):
    def nothing(*_, **__):
        return contextlib.nullcontext()

    def answer(value):
        return lambda *_, **__: value

    stream = SimpleNamespace(wait_stream=nothing)
    card = SimpleNamespace(name="simulated GPU", major=8, minor=0, total_memory=2**35)
    idle = "stream device set_device empty_cache graph_pool_handle set_rng_state"
    idle += " reset_peak_memory_stats"
    return dict.fromkeys(idle.split(), nothing) | {
        "CUDAGraph": lambda: _Graph(simulator),
        "graph": lambda graph, *_, **__: graph.capturing(),
        "synchronize": lambda *_: simulator.wait(),
        "DoubleTensor": lambda values: torch.tensor(values, dtype=torch.double, device=CARD),
        "Stream": answer(stream),
        "current_stream": answer(stream),
        "is_available": answer(True),
        "is_bf16_supported": answer(True),
        "is_current_stream_capturing": lambda: simulator.recording is not None,
        "device_count": answer(1),
        "current_device": answer(0),
        "get_device_properties": answer(card),
        "get_device_name": answer(card.name),
        "get_device_capability": answer((card.major, card.minor)),
        "get_rng_state": answer(torch.ByteTensor()),
    }


@contextlib.contextmanager
def _autocast_on_the_cpu():
    start = torch.autocast.__init__
    enabled = torch.is_autocast_enabled
    dtype = torch.get_autocast_dtype

    def init(self, device_type, dtype=None, *args, **kwargs):
        default = torch.float16 if device_type == "cuda" else None
        start(self, "cpu", dtype or default, *args, **kwargs)

    with (
        mock.patch.object(torch.autocast, "__init__", init),
        mock.patch.object(torch, "is_autocast_enabled", lambda *_: enabled("cpu")),
        mock.patch.object(torch, "get_autocast_dtype", lambda *_: dtype("cpu")),
    ):
        yield


@contextlib.contextmanager
def _quick_interpreter():
    """For one launch. Triton would prepare a helper's module and its types at each call."""
    prepare = interpreter._patch_lang
    convert = interpreter._get_np_dtype
    modules = {}
    types = {}

    def prepare_once(function):
        if function.__module__ not in modules:
            modules[function.__module__] = prepare(function)
        return modules[function.__module__]

    def convert_once(kind):
        if (name := kind.scalar.name) not in types:
            types[name] = convert(kind)
        return types[name]

    with mock.patch.multiple(interpreter, _patch_lang=prepare_once, _get_np_dtype=convert_once):
        yield


@contextlib.contextmanager
def simulated_gpu():
    simulator = Simulator()
    interpret = InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        assert all(map(labelled, tensors_in(args))), "a kernel got a tensor from the host"
        simulator.launches += 1
        with unobserved(), _quick_interpreter():
            return interpret(kernel, *args, **kwargs)

    with (
        mock.patch.multiple(torch.cuda, **_cuda_module(simulator)),
        # Checkpointing compares devices too, and within an operation every tensor is on the CPU.
        mock.patch.dict(
            torch.utils.checkpoint._allowed_determinism_checks_to_fns,
            default=lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype},
        ),
        mock.patch.object(InterpretedFunction, "run", launch),
        _autocast_on_the_cpu(),
        _Operations(simulator),
        _Calls(simulator),
    ):
        yield simulator
