"""Stages of work in a folder, which go on where they were stopped."""

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import staged

logger = logging.getLogger(__name__)


class Recipe(NamedTuple):
    """All that a stage's result depends on."""

    settings: Sequence[Any]
    after: Sequence[str] = ()
    """The stages that it builds on."""


class Stages:
    """A stage is redone if its recipe has changed, or a stage that it builds on has been redone.

    Its earlier output is then renamed, not deleted. What no stage has made is never touched.
    """

    def __init__(self, record: Path, outputs: Sequence[str]) -> None:
        """`outputs` are the names of all that the stages may write beside the `record`."""
        self._record = record
        self.folder = record.parent
        self._stages = _read_record(record)
        # A stage is named after its first output, and any others differ from that in their ending.
        begun = {Path(Path(name).parts[0]).stem for name in self._stages}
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
        """Do the work, unless it is done. It may have to go on from its own leavings.

        The stage's `name` is by default its first output.
        """
        name = name or outputs[0]
        paths = [self.folder / output for output in outputs]
        key = self._key(recipe)
        before = self._stages.get(name, {})
        if before.get("key") == key and before["done"] and all(path.exists() for path in paths):
            logger.info("%s was made before", paths[0] if paths else f"the result of {name}")
            return
        if not before:
            for path in paths:
                _check_free(path)
        elif before["key"] != key or before["done"]:
            for path in paths:
                _set_aside(path)
        self._save(name, key, None)
        work()
        self._save(name, key, uuid.uuid4().hex)

    def retire(self, name: str) -> None:
        """Rename the output of a stage that is no longer run, so that nobody takes it for new."""
        if name in self._stages:
            _set_aside(self.folder / name)

    def migrate(self, name: str, stored: Recipe, recipe: Recipe) -> None:
        """Give a stage its `recipe`, if a record of format 1 holds it under the `stored` one.

        That format took a command letter for letter, with its spelling of paths and its logging.
        """
        stage = self._stages.get(name, {})
        if stage.get("key") == self._key(stored):
            self._save(name, self._key(recipe), stage["done"])

    def _key(self, recipe: Recipe) -> str:
        earlier = [self._stages[name]["done"] for name in recipe.after]
        return hashlib.sha256(json.dumps([*recipe.settings, *earlier]).encode()).hexdigest()

    def _save(self, name: str, key: str, done: str | None) -> None:
        self._stages[name] = {"key": key, "done": done}
        with staged(self._record) as draft:
            draft.write_text(json.dumps(self._stages, indent=2) + "\n", "utf-8")


def _read_record(record: Path) -> dict[str, dict[str, Any]]:
    """Read the stages of a record. A file of that name with anything else in it is the user's."""
    if not os.path.lexists(record):
        return {}
    try:
        stages = json.loads(record.read_bytes())
    except (ValueError, OSError):
        stages = None
    if not (isinstance(stages, dict) and stages and all(map(_is_stage, stages.values()))):
        raise InputError(
            f"{record} already exists, and is no record of an earlier run; choose another --out"
        )
    return stages


def _is_stage(entry: object) -> bool:
    if not isinstance(entry, dict) or entry.keys() != {"key", "done"}:
        return False
    return bool(re.fullmatch("[0-9a-f]{64}", str(entry["key"])))


def _check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists; choose another --out")


def _set_aside(path: Path) -> None:
    if path.exists():
        names = (path.with_name(f"{path.stem}.old{number}{path.suffix}") for number in count(1))
        free = path.rename(next(name for name in names if not name.exists()))
        logger.info("the earlier %s is now %s", path, free)
