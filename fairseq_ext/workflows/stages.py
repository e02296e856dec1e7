"""Running a stage of work: whether it is done, goes on where it was stopped, or starts afresh.

`run_stage` decides that for `cure`, `make-student` and the recipes alike. They differ in how they
remember a stage: the first two in one JSON record, which is here, and a recipe in the files of
`marks.py`. A recipe starts this for each stage, so it imports only the standard library.
"""

import hashlib
import json
import logging
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import staged

logger = logging.getLogger(__name__)

_SHA256 = re.compile("[0-9a-f]{64}")


class Attempt(NamedTuple):
    """What is remembered of the last time that a stage was begun."""

    has_finished: bool
    is_current: bool
    """Whether what it made still holds, for the settings and the inputs of today."""

    @property
    def is_done(self) -> bool:
        return self.has_finished and self.is_current


class Stage(ABC):
    """A piece of work with its outputs, and the memory of its last attempt."""

    can_resume = True
    """Whether the work can go on from what a stopped attempt has left."""

    def is_done(self) -> bool:
        attempt = self.last_attempt()
        return attempt is not None and attempt.is_done

    @abstractmethod
    def last_attempt(self) -> Attempt | None:
        """Look up the last attempt, or return None if the stage has never been begun."""

    @abstractmethod
    def report_done(self) -> None:
        """Tell the user that there is nothing to do."""

    @abstractmethod
    def bring_back(self) -> bool:
        """Restore outputs that were set aside and hold again. Return whether there were any."""

    @abstractmethod
    def check_outputs_free(self) -> None:
        """Refuse a first attempt, if something of the user's lies where the outputs go."""

    @abstractmethod
    def set_outputs_aside(self) -> None:
        """Rename the outputs that are there, to make room for new ones."""

    @abstractmethod
    def mark_begun(self) -> None:
        """Remember that the stage has been begun, and has not finished."""

    @abstractmethod
    def mark_finished(self) -> None:
        """Remember that it has finished, by a word that is new, so what builds on it is redone."""

    @abstractmethod
    def mark_failed(self) -> None:
        """Remember that the work has failed or was interrupted."""


def run_stage(stage: Stage, work: Callable[[], None]) -> None:
    """Do a stage's work, unless it is done.

    Work that was stopped finds its outputs as it left them. Outputs that no longer hold are set
    aside, and never deleted.
    """
    attempt = stage.last_attempt()
    if attempt is not None and attempt.is_done:
        stage.report_done()
        return
    if stage.bring_back():
        return

    if attempt is None:
        stage.check_outputs_free()
    is_stale = attempt is not None and not attempt.is_current
    if is_stale or not stage.can_resume:
        stage.set_outputs_aside()

    stage.mark_begun()
    try:
        work()
    except BaseException:
        stage.mark_failed()
        raise
    stage.mark_finished()


def set_aside(path: Path) -> Path:
    """Rename a file or folder to the first free name like `report.old1.json`, and return that."""
    ending = "" if path.is_dir() else path.suffix
    name = path.name.removesuffix(ending)
    number = 1
    while path.with_name(f"{name}.old{number}{ending}").exists():
        number += 1
    return path.rename(path.with_name(f"{name}.old{number}{ending}"))


class Recipe(NamedTuple):
    """All that a stage's result depends on."""

    settings: Sequence[object]
    """Any values that JSON can hold."""
    after: Sequence[str] = ()
    """The stages that it builds on."""


@dataclass(frozen=True)
class _Entry:
    """One stage in a JSON record."""

    key: str
    """A digest of its recipe, and of the `done` of each stage that it builds on."""
    done: str | None
    """A random word, new each time that the stage finishes. It is None until then."""


class _Record:
    """The JSON file in which `cure` or `make-student` remembers its stages, by their names."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries = _read_entries(path)

    def key_of(self, recipe: Recipe) -> str:
        built_on = [self.entries[name].done for name in recipe.after]
        content = json.dumps([*recipe.settings, *built_on])
        return hashlib.sha256(content.encode()).hexdigest()

    def save(self, name: str, entry: _Entry) -> None:
        self.entries[name] = entry
        content = {stage: asdict(fields) for stage, fields in self.entries.items()}
        with staged(self._path) as draft:
            draft.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


class _RecordedStage(Stage):
    """A stage that is remembered in a JSON record."""

    def __init__(self, record: _Record, name: str, outputs: list[Path], recipe: Recipe) -> None:
        self._record = record
        self._name = name
        self._outputs = outputs
        self._key = record.key_of(recipe)

    def last_attempt(self) -> Attempt | None:
        entry = self._record.entries.get(self._name)
        if entry is None:
            return None
        has_finished = bool(entry.done)
        has_lost_output = has_finished and not all(path.exists() for path in self._outputs)
        return Attempt(has_finished, is_current=entry.key == self._key and not has_lost_output)

    def report_done(self) -> None:
        result = self._outputs[0] if self._outputs else f"the result of {self._name}"
        logger.info("%s was made before", result)

    def bring_back(self) -> bool:
        """Restore nothing, since the record keeps no key for what was set aside."""
        return False

    def check_outputs_free(self) -> None:
        for path in self._outputs:
            _check_free(path)

    def set_outputs_aside(self) -> None:
        for path in self._outputs:
            _set_aside_and_log(path)

    def mark_begun(self) -> None:
        self._record.save(self._name, _Entry(self._key, done=None))

    def mark_finished(self) -> None:
        self._record.save(self._name, _Entry(self._key, done=uuid.uuid4().hex))

    def mark_failed(self) -> None:
        """Leave the entry as it is: it says that the stage has not finished."""


class Stages:
    """The stages of `cure` or `make-student` in one folder.

    A stage is redone if its recipe has changed, or a stage that it builds on has been redone.
    Its earlier output is then renamed, not deleted. What no stage has made is never touched.
    """

    def __init__(self, record: Path, outputs: Sequence[str]) -> None:
        """`outputs` are the names of all that the stages may write beside the `record`."""
        self.folder = record.parent
        self._record = _Record(record)
        # A stage is named after its first output, and any others differ from that in their ending.
        begun = {_top_stem(name) for name in self._record.entries}
        for output in outputs:
            if Path(output).stem not in begun:
                _check_free(self.folder / output)

    def run(
        self,
        outputs: Sequence[str],
        recipe: Recipe,
        work: Callable[[], None],
        name: str = "",
    ) -> None:
        """Do the work, unless it is done. It may have to go on from what a stopped run has left.

        The stage's `name` is by default its first output.
        """
        paths = [self.folder / output for output in outputs]
        stage = _RecordedStage(self._record, name or outputs[0], paths, recipe)
        run_stage(stage, work)

    def retire(self, name: str) -> None:
        """Rename the output of a stage that is no longer run, so that nobody takes it for new."""
        if name in self._record.entries:
            _set_aside_and_log(self.folder / name)

    def migrate(self, name: str, stored: Recipe, recipe: Recipe) -> None:
        """Give a stage its `recipe`, if a record of format 1 holds it under the `stored` one.

        That format took a command letter for letter, with its spelling of paths and its logging.
        """
        record = self._record
        entry = record.entries.get(name)
        if entry is not None and entry.key == record.key_of(stored):
            record.save(name, _Entry(record.key_of(recipe), entry.done))


def _read_entries(record: Path) -> dict[str, _Entry]:
    """Read the stages of a record. A file of that name with anything else in it is the user's."""
    if not os.path.lexists(record):
        return {}
    try:
        content = json.loads(record.read_bytes())
    except (ValueError, OSError):
        content = None
    if not _is_record(content):
        raise InputError(
            f"{record} already exists, and is no record of an earlier run; choose another --out"
        )
    return {name: _Entry(**fields) for name, fields in content.items()}


def _is_record(content: object) -> bool:
    if not isinstance(content, dict) or not content:
        return False
    return all(_is_entry(fields) for fields in content.values())


def _is_entry(fields: object) -> bool:
    if not isinstance(fields, dict) or fields.keys() != {"key", "done"}:
        return False
    return _SHA256.fullmatch(str(fields["key"])) is not None


def _top_stem(output: str) -> str:
    """Return the first part of a path without its ending: `text` for `text/train.en`."""
    top = Path(output).parts[0]
    return Path(top).stem


def _check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists; choose another --out")


def _set_aside_and_log(path: Path) -> None:
    if path.exists():
        new_path = set_aside(path)
        logger.info("the earlier %s is now %s", path, new_path)
