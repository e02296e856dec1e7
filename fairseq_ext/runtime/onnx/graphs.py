"""The engine that runs stages as ONNX graphs."""

import hashlib
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.runtime.forking import ProcessBound
from fairseq_ext.runtime.search.engine import OUTPUTS, SERVED_BY, TRACED_AS, Engine, Sharing, Traits
from fairseq_ext.runtime.search.guidance import Guide

_OLDEST = (1, 21, 1)
_USUAL_THREADS = 4
_SLOWER = ["SkipLayerNormFusion"]  # On a CPU, than the two operators that it replaces.
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_NUMBERS = {int: np.int64, float: np.float32}


def usual_threads() -> int:
    """`OMP_NUM_THREADS`, as for PyTorch; else a thread a core, up to four."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    if given.isdecimal() and int(given):
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _USUAL_THREADS)


def feed(names: list[str], inputs: dict[str, Any]) -> dict[str, np.ndarray]:
    """Those of a stage's inputs that its graph uses, as arrays."""
    return {name: np.asarray(inputs[name], _NUMBERS.get(type(inputs[name]))) for name in names}


class WeightsFile:
    """A file of an export's weights, which stays open.

    So a forked child can start a session of the same model, even if the folder has since been
    moved, replaced or removed, or the child has changed its user.
    """

    def __init__(self, path: Path, digest: str) -> None:
        self.path = path.absolute()
        self._digest = digest
        self._stamp = _stamp(path)
        if hasattr(os, "fork"):  # On Windows, an open file could not be removed.
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def is_in_place(self) -> bool:
        return os.access(self.path, os.R_OK) and _stamp(self.path) == self._stamp

    def read(self) -> bytes:
        """Read the weights that were opened, and refuse them if they have been written over."""
        if self.is_in_place():
            return self.path.read_bytes()
        if hasattr(os, "fork"):
            size = os.fstat(self._descriptor).st_size
            weights = os.pread(self._descriptor, size, 0)  # All children share the position.
            if hashlib.sha256(weights).hexdigest() == self._digest:
                return weights
        raise InputError(
            f"{self.path} has changed since the model was opened; make a new Translator"
        )


class StoredGraph(NamedTuple):
    """A graph in memory, whose weights are still in the files of one folder."""

    content: bytes
    files: list[WeightsFile]

    @contextmanager
    def attached(self, options: Any) -> Iterator[None]:
        """Tell a session's options of the weights. Start the session within this context."""
        add = getattr(options, "add_external_initializers_from_files_in_memory", None)
        in_place = all(file.is_in_place() for file in self.files)
        # The releases that can take weights from memory follow no link out of a folder.
        if add and (not in_place or any(file.path.is_symlink() for file in self.files)):
            names = [file.path.name for file in self.files]
            weights = [file.read() for file in self.files]
            add(names, weights, [len(content) for content in weights])
            yield
        elif not in_place:
            with tempfile.TemporaryDirectory() as folder:
                for file in self.files:
                    Path(folder, file.path.name).write_bytes(file.read())
                options.add_session_config_entry(_WEIGHTS_FOLDER, folder)
                yield
        else:
            if self.files:
                options.add_session_config_entry(_WEIGHTS_FOLDER, str(self.files[0].path.parent))
            yield


def _stamp(file: Path) -> tuple[int, int, int]:
    """Give numbers that change when a file is replaced or written to."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Session(NamedTuple):
    runner: Any
    """ONNX Runtime's session."""
    inputs: list[str]
    outputs: dict[str, str]
    """The graph's name for each output of its stage."""


class GraphEngine(Engine):
    """Runs each stage in ONNX Runtime. `find` gives a stage's graph, and is asked once, at need."""

    def __init__(
        self,
        traits: Traits,
        find: Callable[[str], bytes | StoredGraph],
        threads: int,
        sharing: Sharing = Sharing.ANY,
        guide: Guide | None = None,
    ) -> None:
        self._library = require("onnxruntime")
        version = self._library.__version__
        if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST:
            oldest = ".".join(map(str, _OLDEST))
            raise InputError(f"this needs onnxruntime {oldest} or later, not {version}; upgrade it")
        self.traits = traits
        self.sharing = sharing
        self._find = find
        self._threads = threads
        self._guide = guide
        self._graphs: dict[str, bytes | StoredGraph] = {}
        self._sessions: dict[str, ProcessBound[_Session]] = {}
        self._lock = threading.Lock()

    @property
    def guide(self) -> Guide | None:
        return self._guide

    def run(self, stage: str, **inputs: Any) -> list[Any]:
        """Run a stage. The graph of an older export lacks the later outputs, which are left out."""
        session = self.load(SERVED_BY.get(stage, stage))
        wanted = [session.outputs[name] for name in OUTPUTS[stage] if name in session.outputs]
        return session.runner.run(wanted, feed(session.inputs, inputs))

    def load(self, stage: str) -> _Session:
        """Give a stage's session, and start it if need be.

        A forked child lacks the threads of its parent's sessions, and so starts its own. Those of
        one thread run in their caller's, so they stay, and the processes share their memory.
        """
        with self._lock:
            session = self._sessions.get(stage)
            if session is None or (self._threads > 1 and session.is_inherited):
                session = ProcessBound(self._start(stage))
                self._sessions[stage] = session
            return session.value

    def _start(self, stage: str) -> _Session:
        options = self._library.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.enable_mem_pattern = False  # It would plan anew for each shape.
        # Between calls, idle threads would take the cores from the other graphs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if stage not in self._graphs:
            self._graphs[stage] = self._find(stage)
        graph = self._graphs[stage]
        with ExitStack() as stack:
            if isinstance(graph, StoredGraph):
                stack.enter_context(graph.attached(options))
                graph = graph.content
            runner = self._library.InferenceSession(
                graph, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOWER
            )
        inputs = [value.name for value in runner.get_inputs()]
        names = [value.name for value in runner.get_outputs()]
        outputs = dict(zip(OUTPUTS[TRACED_AS.get(stage, stage)], names, strict=False))
        return _Session(runner, inputs, outputs)
