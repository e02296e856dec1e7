"""The documented commands as stages. Each is printed, so that a user can run it alone."""

import gc
import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout

import fairseq_ext
from fairseq_ext.cli import run_command, user_dir
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import staged
from fairseq_ext.shell import shell_line
from fairseq_ext.workflows.stages import Recipe, Stages
from fairseq_ext.workflows.training import LOG_FLAGS, child_process, train
from fairseq_ext.workflows.training_flags import TrainingFlags

logger = logging.getLogger(__name__)

Words = Sequence[Any]
SAVES = "checkpoints"
"""The training's stage, and its folder."""
_MAIN = "import sys; from fairseq_ext.cli import main; sys.exit(main())"


class Place(str):
    """A word that names a model or a file as the user has spelt it. It counts as a `Path`."""


class Inputs(NamedTuple):
    """What a command reads. It stands for each `Path`, so a file's name and place redo nothing."""

    after: Sequence[str] = ()
    """The stages that the command builds on."""
    contents: str = ""
    """A digest of its other inputs."""
    stored: "Inputs | None" = None
    """The same as a record of format 1 has it, if that differs."""


class Commands(Stages):
    """A command also gets its `neutral` words, but its result stands whatever they are."""

    def __init__(self, record: Path, outputs: Sequence[str], lab: Path | None = None) -> None:
        """`lab` is the workflow's --user-dir."""
        super().__init__(record, outputs)
        self._lab = lab

    def make(
        self, outputs: Sequence[str], words: Words, inputs: Inputs, neutral: Words = ()
    ) -> None:
        """Run a command whose output appears whole or not at all."""

        def work() -> None:
            if not (self.folder / outputs[0]).exists():
                _run(self._with_lab([*words, *neutral]))

        self.run(outputs, self._recipe(outputs[0], words, inputs), work)

    def add(
        self,
        name: str,
        words: Words,
        inputs: Inputs,
        outputs: Sequence[str] = (),
        neutral: Words = (),
        gpus: int = 0,
    ) -> None:
        """Run a command that adds to another's folder and resumes by itself, in a shard a GPU."""

        def work() -> None:
            if gpus > 1:
                _run_shards(self._with_lab([*words, *neutral]), gpus)
            else:
                _run(self._with_lab([*words, *neutral]))

        self.run(outputs, self._recipe(name, words, inputs), work, name)

    def measure(self, outputs: Sequence[str], words: Words, inputs: Inputs) -> dict[str, Any]:
        """Run a command that prints JSON, which becomes the first output."""
        path = self.folder / outputs[0]
        words = [*words, "--json"]

        def work() -> None:
            with staged(path) as draft, draft.open("w") as file, redirect_stdout(file):
                _run(self._with_lab(words))

        self.run(outputs, self._recipe(outputs[0], words, inputs), work)
        return json.loads(path.read_bytes())

    def train(self, data: Path, flags: TrainingFlags, recipe: Recipe, stored: Recipe) -> None:
        """Run stock `fairseq-train`. `stored` has its flags as a record of format 1 has them."""
        saves = self.folder / SAVES
        plugin = self._lab or Path(fairseq_ext.__file__).parent
        start = [data, "--user-dir", plugin, "--save-dir", saves]
        if self._lab:  # Its code may hold the model, the criterion or the rule.
            recipe = Recipe([*recipe.settings, user_dir.digest_code(self._lab)], recipe.after)

        def work() -> None:
            flags.check_resuming(saves / "checkpoint_last.pt")
            _free_memory()
            words = _announced("fairseq-train", [*start, *flags.words, *LOG_FLAGS])
            train(words, flags.args.max_update, saves / "train.log")

        stored_words = _as_stored([*start, *stored.settings, *LOG_FLAGS])
        self.migrate(SAVES, Recipe(stored_words, stored.after), recipe)
        self.run([SAVES], recipe, work)

    def _with_lab(self, words: Words) -> Words:
        if self._lab and words[0] in user_dir.COMMANDS:
            return [*words, "--user-dir", self._lab]
        return words

    def _recipe(self, name: str, words: Words, inputs: Inputs) -> Recipe:
        """Make a command's recipe, and move its stage there from a record of format 1."""
        settings = ["PATH" if isinstance(word, Path | Place) else str(word) for word in words]
        settings = [word for word in settings if word != "--cpu"]
        recipe = Recipe([*settings, inputs.contents], inputs.after)
        stored = inputs.stored or inputs
        self.migrate(name, Recipe([*_as_stored(words), stored.contents], stored.after), recipe)
        return recipe


@contextmanager
def working_in(
    folder: Path,
    job: str,
    outputs: Sequence[str],
    inputs: Iterable[str | Path | None] = (),
    lab: Path | None = None,
) -> Iterator[Commands]:
    """Hold a folder for one job. `outputs` are the names of all that it may write there.

    `lab` is the job's --user-dir.
    """
    if lab:
        user_dir.check_imports_plugin(lab)
    record = folder / f"{job}.json"
    _check_apart([*inputs, lab], [record, *(folder / name for name in outputs)])
    Stages(
        record, outputs
    )  # It refuses a folder of the user's, before any lock file is left there.
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / f".{job}.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another {job} is at work in {folder}") from None
    with lock:
        try:
            yield Commands(record, outputs, lab)
        except KeyboardInterrupt:
            logger.info("stopped; run the same command again to go on")
            raise


def _check_apart(inputs: Iterable[str | Path | None], outputs: Sequence[Path]) -> None:
    """Refuse an input that a stage could rename or replace."""
    for given in inputs:
        if not given or not Path(given).exists():
            continue
        for output in outputs:
            if Path(given).resolve().is_relative_to(output.resolve()):
                raise InputError(
                    f"{given} is an input, and {output} would be an output; choose another --out"
                )


def _as_stored(words: Words) -> list[str]:
    """Spell a command as a record of format 1 does."""
    return [word.name if isinstance(word, Path) else str(word) for word in words]


def _announced(program: str, words: Words) -> list[str]:
    arguments = list(map(str, words))
    print(f"\n$ {program} {shell_line(arguments)}", file=sys.stderr)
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
