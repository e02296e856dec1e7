"""The work of the documented commands, as the stages of a workflow.

A stage calls a command's function with its settings. It first prints the equivalent command line,
so that a user can run it alone.
"""

import gc
import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from filelock import FileLock, Timeout

import fairseq_ext
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import staged
from fairseq_ext.shell import shell_line
from fairseq_ext.training.fast_cpu import return_freed_memory
from fairseq_ext.workflows import user_dir
from fairseq_ext.workflows.command_line import CommandSettings, Place, Word, command_line
from fairseq_ext.workflows.stages import Recipe, Stages
from fairseq_ext.workflows.training import LAST_CHECKPOINT, LOG_FLAGS, child_process, train
from fairseq_ext.workflows.training_flags import TrainingFlags

logger = logging.getLogger(__name__)

SAVES = "checkpoints"
"""The training's stage, and its folder."""
_SHARD_PROGRAM = "import sys; from fairseq_ext.cli import main; sys.exit(main())"
"""`fairseq-ext` in this very interpreter, whatever the PATH holds."""


class StoredResult(Protocol):
    """A command's result, which its flag `--json` prints."""

    def to_json(self) -> dict[str, Any]: ...

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self: ...


_Settings = TypeVar("_Settings", bound=CommandSettings)
_Result = TypeVar("_Result", bound=StoredResult)


class Inputs(NamedTuple):
    """What a command reads. It stands for each `Path`, so a file's name and place redo nothing."""

    after: Sequence[str] = ()
    """The stages that the command builds on."""
    contents: str = ""
    """A digest of its other inputs."""
    in_format_1: "Inputs | None" = None
    """The same as a record of format 1 has it, if that differs."""


class Commands(Stages):
    """Runs commands as stages, each unless it has finished with the same settings and inputs.

    Where a method takes `neutral`, that names the fields of the settings which cannot change the
    result. The command gets them, but a finished stage stands whatever they are.
    """

    def __init__(self, record: Path, outputs: Sequence[str], lab: Path | None = None) -> None:
        """Open the record of stages. `lab` is the workflow's --user-dir."""
        super().__init__(record, outputs)
        self._lab = lab

    @property
    def last_checkpoint(self) -> Path:
        return self.folder / SAVES / LAST_CHECKPOINT

    def create(
        self,
        output: str,
        function: Callable[[_Settings], None],
        settings: _Settings,
        inputs: Inputs,
        neutral: Collection[str] = (),
    ) -> None:
        """Run a command whose output appears whole or not at all."""

        def work() -> None:
            if not (self.folder / output).exists():
                self._announce_command(command_line(settings))
                function(settings)

        recipe = self._migrated_recipe(output, command_line(settings, without=neutral), inputs)
        self.run([output], recipe, work)

    def add_to_folder(
        self,
        name: str,
        function: Callable[[_Settings], None],
        settings: _Settings,
        inputs: Inputs,
        outputs: Sequence[str] = (),
        neutral: Collection[str] = (),
        gpus: int = 0,
    ) -> None:
        """Run a command that adds to an earlier stage's folder, and resumes by itself.

        With several `gpus`, each gets a process that does a shard of the work.
        """
        words = command_line(settings)

        def work() -> None:
            if gpus > 1:
                _run_shards(self._with_user_dir(words), gpus)
            else:
                self._announce_command(words)
                function(settings)

        recipe = self._migrated_recipe(name, command_line(settings, without=neutral), inputs)
        self.run(outputs, recipe, work, name)

    def measure(
        self,
        outputs: Sequence[str],
        function: Callable[[_Settings], _Result],
        settings: _Settings,
        inputs: Inputs,
        result_type: type[_Result],
        neutral: Collection[str] = (),
    ) -> _Result:
        """Run a command that has a result, and store that as JSON in the first output.

        The result is always read from there, so it is the same when the stage was done before.
        """
        path = self.folder / outputs[0]
        words = [*command_line(settings), "--json"]

        def work() -> None:
            self._announce_command(words)
            result = function(settings)
            with staged(path) as draft:
                draft.write_text(json.dumps(result.to_json()) + "\n", "utf-8")

        essential_words = [*command_line(settings, without=neutral), "--json"]
        self.run(outputs, self._migrated_recipe(outputs[0], essential_words, inputs), work)
        return result_type.from_json(json.loads(path.read_bytes()))

    def train(
        self,
        data: Path,
        flags: TrainingFlags,
        recipe: Recipe,
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        """Run stock `fairseq-train`, in a process of its own. `on_start` is called before that."""
        saves = self.folder / SAVES
        plugin = self._lab or Path(fairseq_ext.__file__).parent
        folders: list[Word] = [data, "--user-dir", plugin, "--save-dir", saves]
        if self._lab:  # Its code may hold the model, the criterion or the rule.
            recipe = Recipe([*recipe.settings, user_dir.digest_code(self._lab)], recipe.after)

        def work() -> None:
            flags.check_resuming(self.last_checkpoint)
            on_start()
            _free_memory()
            arguments = [str(word) for word in (*folders, *flags.words, *LOG_FLAGS)]
            _announce("fairseq-train", arguments)
            train(arguments, flags.args.max_update, saves / "train.log")

        self.run([SAVES], recipe, work)

    def _announce_command(self, words: Sequence[Word]) -> None:
        """Print the command whose work comes next, and free the memory of the stages before."""
        _free_memory()
        _announce("fairseq-ext", self._with_user_dir(words))

    def _with_user_dir(self, words: Sequence[Word]) -> Sequence[Word]:
        command = words[0]
        if self._lab and command in user_dir.COMMANDS:
            return [*words, "--user-dir", self._lab]
        return words

    def _migrated_recipe(self, name: str, words: Sequence[Word], inputs: Inputs) -> Recipe:
        """Make a command's recipe, and move its stage there from a record of format 1."""
        recipe = Recipe([*_spell_for_key(words), inputs.contents], inputs.after)
        old_inputs = inputs.in_format_1 or inputs
        old_recipe = Recipe([*_spell_as_format_1(words), old_inputs.contents], old_inputs.after)
        self.migrate(name, old_recipe, recipe)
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

    `lab` is the job's --user-dir, which the caller has imported.
    """
    if lab:
        user_dir.check_imports_plugin(lab)
    record = folder / f"{job}.json"
    output_paths = [folder / name for name in outputs]
    _check_inputs_are_apart([*inputs, lab], [record, *output_paths])
    # This refuses a folder of the user's, before any lock file is left there.
    Stages(record, outputs)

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


def _check_inputs_are_apart(inputs: Iterable[str | Path | None], outputs: Sequence[Path]) -> None:
    """Refuse an input that a stage could rename or replace."""
    for given in inputs:
        if not given or not Path(given).exists():
            continue
        for output in outputs:
            if Path(given).resolve().is_relative_to(output.resolve()):
                raise InputError(
                    f"{given} is an input, and {output} would be an output; choose another --out"
                )


def _spell_for_key(words: Sequence[Word]) -> list[str]:
    """Spell a command without where its files lie, and without where it runs."""
    spelt = []
    for word in words:
        if isinstance(word, Path | Place):
            spelt.append("PATH")
        elif word != "--cpu":
            spelt.append(str(word))
    return spelt


def _spell_as_format_1(words: Sequence[object]) -> list[str]:
    """Spell a command as a record of format 1 does."""
    return [word.name if isinstance(word, Path) else str(word) for word in words]


def _announce(program: str, words: Sequence[Word]) -> None:
    print(f"\n$ {program} {shell_line(words)}", file=sys.stderr)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()


def _run_shards(words: Sequence[Word], gpus: int) -> None:
    """Run a command in one process for each card, and wait for them all."""
    _free_memory()
    shards: list[subprocess.Popen[str]] = []
    with ExitStack() as stack:
        for number, card in enumerate(_name_cards(gpus)):
            arguments = [str(word) for word in words]
            arguments += ["--num-shards", str(gpus), "--shard-id", str(number)]
            _announce(f"CUDA_VISIBLE_DEVICES={card} fairseq-ext", arguments)
            command = [sys.executable, "-c", _SHARD_PROGRAM, *arguments]
            variables = os.environ | {"CUDA_VISIBLE_DEVICES": card}
            shards.append(stack.enter_context(child_process(command, env=variables)))
    for number, shard in enumerate(shards):
        if shard.returncode:
            raise InputError(f"shard {number} of {words[0]} failed; run the command again to go on")


def _name_cards(count: int) -> list[str]:
    """Name the first so many visible cards, as CUDA_VISIBLE_DEVICES takes them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return visible.split(",")[:count]
    return [str(number) for number in range(count)]
