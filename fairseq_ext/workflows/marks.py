"""The stages of a recipe, and the marks that remember them.

While a stage runs, `NAME.begun` holds a checksum of its inputs. Then `NAME.done` has three lines:

    fairseq-train DATA --save-dir WORK/student ...
    after CHECKSUM
    finished TIME RANDOM

The marks of earlier releases must stand, so the first two lines have to be made as they were.
No mark holds anything of the hardware.
"""

import glob
import locale
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.files.staging import staged
from fairseq_ext.workflows.neutral import same_command
from fairseq_ext.workflows.stages import Attempt, Stage, set_aside

_TEXT_FLAG = re.compile("--(train|valid|test|extra|prompts)(pref)?")
"""A flag that names a text file, or the start of several files' names."""


class Places(NamedTuple):
    """A recipe's folders, as its commands spell them."""

    work: str
    data: str
    plugin: str
    root: str
    text: str

    def abbreviate(self, line: str) -> str:
        """Put names in place of the folders, so that moving them redoes nothing."""
        line = line.replace(self.work, "WORK")
        line = line.replace(self.data, "DATA")
        line = line.replace(self.plugin, "PLUGIN")
        line = line.replace(self.root, "ROOT")
        return line.replace(f" {self.text}/", " TEXT/")


class _Mark(NamedTuple):
    """What a `.done` file says."""

    command: str
    checksum: str


def done_path(work: str, name: str) -> Path:
    """Name the file that says that a stage has finished."""
    return Path(work, f"{name}.done")


def announce(message: str) -> None:
    """Print a line of a recipe's log."""
    print(f"== {message}", file=sys.stderr, flush=True)


class MarkedStage(Stage):
    """One command of a recipe.

    Its output is the folder of its --save-dir, --out or --destdir. A command without one, such as
    `distill`, adds to the prepared folder. An object keeps its checksum, so make a new one after
    waiting for other stages.
    """

    def __init__(
        self, name: str, command: Sequence[str], places: Places, data_stages: Sequence[str]
    ) -> None:
        """`data_stages` are those before it that have written to the prepared folder."""
        self._name = name
        self._command = command
        self._places = places
        self._data_stages = data_stages
        self._line = places.abbreviate(" ".join(command))
        self._done = done_path(places.work, name)
        self._begun = self._done.with_suffix(".begun")
        self._replaced_mark: str | None = None

        saves = _path_after(["--save-dir"], command)
        out = _path_after(["--out", "--destdir"], command)
        self._folder = saves or out
        self.can_resume = saves is not None or out is None

    def last_attempt(self) -> Attempt | None:
        """Look up the last attempt. A stopped one goes on with any flags, on the same inputs."""
        mark = _read_mark(self._done)
        if mark is not None:
            return Attempt(has_finished=True, is_current=self._matches(mark))
        begun_on = _read_text(self._begun)
        if begun_on is not None:
            return Attempt(has_finished=False, is_current=begun_on.strip() == self._checksum)
        return None

    def is_outdated(self) -> bool:
        """Tell whether the stage has finished, with whatever flags, on other inputs."""
        mark = _read_mark(self._done)
        return mark is not None and mark.checksum != self._checksum

    def report_done(self) -> None:
        """Report work that was done while this process waited. A recipe has looked before that."""
        announce(f"{self._name}: done by another process")

    def report_change(self) -> None:
        """If the stage has finished and no longer holds, show the command that it had."""
        mark = _read_mark(self._done)
        if mark is not None and not self._matches(mark):
            announce(
                f"the command or the inputs of {self._name} have changed. "
                f"It had finished as: {mark.command}"
            )

    def check_outputs_free(self) -> None:
        """Refuse nothing, since all that is in a recipe's folders is taken to be its own."""

    def set_outputs_aside(self) -> None:
        """Rename the stage's folder. If it had finished, its mark becomes `FOLDER.oldN.mark`."""
        folder = self._folder
        if folder is None or not folder.is_dir():
            return
        if not any(folder.iterdir()):
            folder.rmdir()
            return
        old_folder = set_aside(folder)
        old_mark = Path(f"{old_folder}.mark")
        old_mark.unlink(missing_ok=True)  # The user may have removed an old folder, and left this.
        if self._done.exists():
            shutil.move(self._done, old_mark)  # A prepared folder may be on another disk.
        announce(f"the earlier {folder} is now {old_folder}")

    def bring_back(self) -> bool:
        """Restore a folder that this command has made of these inputs, if one was set aside.

        Its mark comes back with it, so what was built on it stands again too.
        """
        if self._folder is None:
            return False
        for old_mark in _find_paths(str(self._folder), ".old*.mark"):
            old_folder = old_mark.with_suffix("")
            mark = _read_mark(old_mark)
            if mark is None or not old_folder.is_dir() or not self._matches(mark):
                continue
            self.set_outputs_aside()
            self._done.unlink(missing_ok=True)
            self._begun.unlink(missing_ok=True)
            old_folder.rename(self._folder)
            shutil.move(old_mark, self._done)
            announce(f"{self._name}: done before, and brought back from {old_folder}")
            return True
        return False

    def mark_begun(self) -> None:
        self._replaced_mark = _read_text(self._done)
        self._done.unlink(missing_ok=True)
        _write_text(self._begun, f"{self._checksum}\n")

    def mark_failed(self) -> None:
        """Put back the mark of a stage without a folder. Only its success replaces its result."""
        if self._folder is None and self._replaced_mark is not None:
            _write_text(self._done, self._replaced_mark)

    def mark_finished(self) -> None:
        occasion = f"{time.ctime()} {uuid.uuid4().hex}"
        _write_text(self._done, f"{self._line}\nafter {self._checksum}\nfinished {occasion}\n")
        self._begun.unlink(missing_ok=True)

    def _matches(self, mark: _Mark) -> bool:
        """Tell whether a mark differs from this stage in nothing that can change a result."""
        return mark.checksum == self._checksum and same_command(mark.command, self._line)

    @cached_property
    def _checksum(self) -> str:
        """The checksum of the inputs. It changes when a stage that this one builds on is redone."""
        return _checksum_files([*self._marks_built_on(), *self._named_files()])

    def _marks_built_on(self) -> Iterator[Path]:
        """Yield the marks of the data stages, and of each stage whose folder the command names."""
        work = self._places.work
        for mark in _find_paths(f"{work}/", "*.done"):
            other = mark.stem
            if other == self._name:
                continue
            is_named = any(f"{work}/{other}/" in word for word in self._command)
            if is_named or other in self._data_stages:
                yield mark

    def _named_files(self) -> list[Path]:
        """List the files of the text and of the Hugging Face model that the command names."""
        paths: list[Path] = []
        for word, value in pairwise(self._command):
            if word == "import-hf" and os.path.isdir(value):
                paths += _sort_by_locale(Path(value).iterdir())
            if _TEXT_FLAG.fullmatch(word):
                paths.append(Path(value))
                paths += _find_paths(value, ".*")
        return [path for path in paths if path.is_file()]


def _path_after(flags: Sequence[str], command: Sequence[str]) -> Path | None:
    """Return the value of the first of these flags in a command, if it has one."""
    for word, value in pairwise(command):
        if word in flags:
            return Path(value)
    return None


def _read_mark(path: Path) -> _Mark | None:
    """Read a mark, if it is there. An empty one, as an early release left it, matches nothing."""
    text = _read_text(path)
    if text is None:
        return None
    command, _, rest = text.rpartition("\nafter ")
    checksum, _, _ = rest.partition("\n")
    return _Mark(command, checksum)


def _read_text(path: Path) -> str | None:
    try:
        return os.fsdecode(path.read_bytes())
    except FileNotFoundError:
        return None


def _write_text(path: Path, text: str) -> None:
    """Write a file so that another process sees all of it or none."""
    with staged(path) as draft:
        draft.write_bytes(os.fsencode(text))


def _find_paths(start: str, pattern: str) -> list[Path]:
    """Find the paths that begin with `start`, and go on as a glob pattern says."""
    matches = glob.glob(glob.escape(start) + pattern)
    return _sort_by_locale(Path(match) for match in matches)


def _sort_by_locale(paths: Iterable[Path]) -> list[Path]:
    """Sort paths as a shell does, since that order has gone into the stored checksums."""
    return sorted(paths, key=lambda path: locale.strxfrm(str(path)))


def _checksum_files(paths: Sequence[Path]) -> str:
    """Return what `cat FILE... | cksum` prints. Python's library lacks that checksum."""
    with subprocess.Popen(["cksum"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cksum:
        assert cksum.stdin is not None
        for path in paths:
            try:
                with path.open("rb") as stream:
                    shutil.copyfileobj(stream, cksum.stdin)
            except FileNotFoundError:
                continue  # It is the mark of a stage that another process has just begun again.
        output, _ = cksum.communicate()
    return output.decode().strip()
