"""The engine that runs stages as ONNX graphs."""

import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.runtime.engine import OUTPUTS, SERVED_BY, TRACED_AS, Engine, Sharing, Traits
from fairseq_ext.runtime.guidance import Guide

_OLDEST = (1, 21, 1)
_USUAL_THREADS = 4
_SLOWER = ["SkipLayerNormFusion"]  # On a CPU, than the two operators that it replaces.
_NUMBERS = {int: np.int64, float: np.float32}
_Session = tuple[Any, list[str], dict[str, str]]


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


class EditedGraph(NamedTuple):
    """A graph in memory, whose weights are still in their file."""

    content: bytes
    weights: Path

    def attach(self, options: Any) -> bytes | None:
        """Tell a session's options of the weights. The result must outlive the session's start."""
        add = getattr(options, "add_external_initializers_from_files_in_memory", None)
        if add and self.weights.is_symlink():  # Recent releases follow no link out of a folder.
            content = self.weights.read_bytes()
            add([self.weights.name], [content], [len(content)])
            return content
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(self.weights.parent))
        return None


class GraphEngine(Engine):
    """`find` gives a stage's graph. It is asked once, when needed."""

    def __init__(
        self,
        traits: Traits,
        find: Callable[[str], str | bytes | EditedGraph],
        threads: int,
        sharing: Sharing = Sharing.ANY,
        guide: Guide | None = None,
    ) -> None:
        self._library = require("onnxruntime")
        version = self._library.__version__
        if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST:
            oldest = ".".join(map(str, _OLDEST))
            raise InputError(f"this needs onnxruntime {oldest} or later, not {version}; upgrade it")
        self.traits, self._find, self._threads = traits, find, threads
        self.sharing, self._guide = sharing, guide
        self._sessions: dict[str, _Session] = {}
        self._lock = threading.Lock()

    @property
    def guide(self) -> Guide | None:
        return self._guide

    def run(self, stage: str, **inputs: Any) -> list[Any]:
        """The graph of an older export lacks the later outputs, and they are left out."""
        session, used, outputs = self.load(SERVED_BY.get(stage, stage))
        return session.run([outputs[n] for n in OUTPUTS[stage] if n in outputs], feed(used, inputs))

    def load(self, stage: str) -> _Session:
        """The stage's session, and its graph's inputs, and the graph's name for each output."""
        with self._lock:
            if stage not in self._sessions:
                options = self._library.SessionOptions()
                options.intra_op_num_threads = self._threads
                options.enable_mem_pattern = False  # It would plan anew for each shape.
                # Between calls, idle threads would take the cores from the other graphs.
                options.add_session_config_entry("session.force_spinning_stop", "1")
                graph = self._find(stage)
                if isinstance(graph, EditedGraph):
                    _weights = graph.attach(options)
                    graph = graph.content
                session = self._library.InferenceSession(
                    graph, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOWER
                )
                used = [value.name for value in session.get_inputs()]
                names = (value.name for value in session.get_outputs())
                outputs = dict(zip(OUTPUTS[TRACED_AS.get(stage, stage)], names, strict=False))
                self._sessions[stage] = session, used, outputs
            return self._sessions[stage]
