"""The documented commands as stages. Each is printed, so that a user can run it alone."""

import gc
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

import fairseq_ext
from fairseq_ext.cli import run_command
from fairseq_ext.cli.pipeline.stages import Stages
from fairseq_ext.cli.pipeline.training import LOG_FLAGS, child_process, train
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import staged

Words = Sequence[Any]
_MAIN = "import sys; from fairseq_ext.cli import main; sys.exit(main())"


class Commands(Stages):
    """`after` names the stages that one builds on, and `contents` is a digest of other inputs."""

    def make(
        self, outputs: Sequence[str], words: Words, after: Sequence[str] = (), contents: str = ""
    ) -> None:
        """For a command whose output appears whole or not at all."""

        def work() -> None:
            if not (self.folder / outputs[0]).exists():
                _run(words)

        self.run(outputs, _recipe(words, contents), work, after)

    def add(
        self,
        name: str,
        words: Words,
        after: Sequence[str],
        contents: str = "",
        outputs: Sequence[str] = (),
        placement: Words = (),
        gpus: int = 0,
    ) -> None:
        """For one that adds to another's folder and resumes by itself, in a shard for each GPU.

        Its result stands whatever the `placement`.
        """

        def work() -> None:
            if gpus > 1:
                _run_shards([*words, *placement], gpus)
            else:
                _run([*words, *placement])

        self.run(outputs, _recipe(words, contents), work, after, name)

    def measure(self, outputs: Sequence[str], words: Words, after: Sequence[str]) -> dict[str, Any]:
        """The first output is the JSON that the command prints."""
        path, words = self.folder / outputs[0], [*words, "--json"]

        def work() -> None:
            with staged(path) as draft, draft.open("w") as file, redirect_stdout(file):
                _run(words)

        self.run(outputs, _recipe(words, ""), work, after)
        return json.loads(path.read_bytes())

    def train(
        self, data: Path, saves: Path, flags: Words, updates: int, after: Sequence[str]
    ) -> None:
        """Stock `fairseq-train`."""
        plugin = Path(fairseq_ext.__file__).parent
        words = [data, "--user-dir", plugin, "--save-dir", saves, *flags, *LOG_FLAGS]

        def work() -> None:
            _free_memory()
            train(_announced("fairseq-train", words), updates, saves / "train.log")

        self.run([saves.name], _recipe(words), work, after)


@contextmanager
def working_in(folder: Path, job: str, outputs: Sequence[str]) -> Iterator[Commands]:
    """`outputs` are the names of all that the job may write there."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / f".{job}.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another {job} is at work in {folder}") from None
    with lock:
        yield Commands(folder / f"{job}.json", outputs)


def _recipe(words: Words, *more: str) -> list[str]:
    """Without the places of the folder and the plugin, so that moving them redoes nothing."""
    return [*(word.name if isinstance(word, Path) else str(word) for word in words), *more]


def _announced(program: str, words: Words) -> list[str]:
    arguments = list(map(str, words))
    print(f"\n$ {program} {shlex.join(arguments)}", file=sys.stderr)
    return arguments


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _run(words: Words) -> None:
    _free_memory()
    run_command(_announced("fairseq-ext", words))


def _run_shards(words: Words, gpus: int) -> None:
    _free_memory()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = visible.split(",") if visible else map(str, range(gpus))
    with ExitStack() as stack:
        shards: list[subprocess.Popen[str]] = []
        for number, card in zip(range(gpus), cards, strict=False):
            own = [*words, "--num-shards", gpus, "--shard-id", number]
            arguments = _announced(f"CUDA_VISIBLE_DEVICES={card} fairseq-ext", own)
            variables = os.environ | {"CUDA_VISIBLE_DEVICES": card}
            command = [sys.executable, "-c", _MAIN, *arguments]
            shards.append(stack.enter_context(child_process(command, env=variables)))
    if failed := [number for number, shard in enumerate(shards) if shard.returncode]:
        raise InputError(f"shard {failed[0]} of {words[0]} failed; run the command again to go on")
