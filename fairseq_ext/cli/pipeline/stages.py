"""Stages of work in a folder, which go on where they were stopped."""

import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import staged

logger = logging.getLogger(__name__)


class Stages:
    """A stage is redone if its recipe has changed, or a stage that it builds on has been redone.

    Its earlier output is then renamed, not deleted. What no stage has made is never touched.
    """

    def __init__(self, record: Path, outputs: Sequence[str]) -> None:
        """`outputs` are the names of all that the stages may write beside the `record`."""
        self._record, self.folder = record, record.parent
        try:
            self._stages = dict(json.loads(record.read_bytes())) if record.exists() else {}
        except (ValueError, TypeError):
            raise InputError(f"{record} is damaged; choose another --out") from None
        taken = [] if self._stages else [name for name in outputs if (self.folder / name).exists()]
        if taken:
            raise InputError(f"{self.folder / taken[0]} already exists; choose another --out")

    def run(
        self,
        outputs: Sequence[str],
        recipe: Sequence[str],
        work: Callable[[], None],
        after: Sequence[str] = (),
        name: str = "",
    ) -> None:
        """The default `name` is its first output. It may have to go on from its own leavings."""
        name, paths = name or outputs[0], [self.folder / output for output in outputs]
        inputs = json.dumps([*recipe, *(self._stages[other]["done"] for other in after)])
        key, before = hashlib.sha256(inputs.encode()).hexdigest(), self._stages.get(name, {})
        if before.get("key") == key and before["done"] and all(path.exists() for path in paths):
            logger.info("%s was made before", paths[0] if paths else f"the result of {name}")
            return
        if before.get("key") != key or before["done"]:
            for path in paths:
                _set_aside(path)
        self._save(name, key, None)
        work()
        self._save(name, key, uuid.uuid4().hex)

    def _save(self, name: str, key: str, done: str | None) -> None:
        self._stages[name] = {"key": key, "done": done}
        with staged(self._record) as draft:
            draft.write_text(json.dumps(self._stages, indent=2) + "\n", "utf-8")


def _set_aside(path: Path) -> None:
    if path.exists():
        names = (path.with_name(f"{path.stem}.old{number}{path.suffix}") for number in count(1))
        free = path.rename(next(name for name in names if not name.exists()))
        logger.info("the earlier %s is now %s", path, free)
