"""A recipe's plan: its stages, what each needs, and the locks that keep processes apart."""

import fcntl
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fairseq_ext.errors import InputError
from fairseq_ext.workflows.marks import announce, done_path


class Lock(NamedTuple):
    """A lock on a stage. It is exclusive while the stage runs, and shared while it is needed."""

    path: Path
    is_shared: bool

    def acquire(self) -> BinaryIO:
        """Wait for the lock. It is held until all processes have closed the returned file."""
        file = self.path.open("a+b")  # On NFS, a shared lock needs a file that is open for reading.
        operation = fcntl.LOCK_SH if self.is_shared else fcntl.LOCK_EX
        try:
            fcntl.flock(file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            announce(f"waiting for another process, which holds {self.path}")
            fcntl.flock(file, operation)
        except OSError:
            announce(f"cannot lock {self.path}, so run only one recipe at a time in that folder")
        return file


class Plan:
    """The stages of a recipe, and what each of them needs."""

    def __init__(
        self,
        entries: Sequence[str],
        work: str,
        other_folders: Mapping[str, str],
        outdated: Sequence[str],
    ) -> None:
        """Read entries such as `table:student,fast`, in which commas or spaces part the needs.

        A stage's mark and lock are in `work`, unless `other_folders` has it. The `outdated` stages
        are not to be run, though their inputs have changed since they were.
        """
        self._work = work
        self._other_folders = other_folders
        self._outdated = outdated
        self._needs: dict[str, list[str]] = {}
        for entry in entries:
            name, _, direct_needs = entry.partition(":")
            all_needs = []
            for need in direct_needs.replace(",", " ").split():
                all_needs += [*self._needs_of(need), need]
            self._needs[name] = list(dict.fromkeys(all_needs))

    def check_choice(self, chosen: Sequence[str]) -> None:
        """Refuse stages that are unknown, or that lack what they need. No choice means all."""
        planned = list(self._needs)
        for name in chosen:
            if name not in planned:
                names = " ".join(planned)
                raise InputError(f"STAGES names {name}, but this recipe has only: {names}")
        coming = chosen or planned
        for name in planned:
            if name in coming:
                self.check_needs(name, coming)

    def check_needs(self, name: str, coming: Sequence[str] = ()) -> None:
        """Refuse a stage unless all that it needs has finished, or is among the `coming` stages."""
        name = _planned_name(name)
        awaited = [need for need in self._needs_of(name) if need not in coming]
        missing = " ".join(need for need in awaited if not self._has_finished(need))
        if missing:
            raise InputError(
                f"the stage {name} needs these to finish first, on their present inputs: {missing}"
            )

    def locks_of(self, name: str) -> list[Lock]:
        """List the locks under which no other process runs a stage, or redoes one that it needs.

        All processes take them in the order of the needs, so no two wait for each other.
        """
        name = _planned_name(name)
        locks = []
        for need in self._needs_of(name):
            locks.append(Lock(Path(self._folder_of(need), f".{need}.lock"), is_shared=True))
        locks.append(Lock(Path(self._work, f".{name}.lock"), is_shared=False))
        return locks

    def _needs_of(self, name: str) -> list[str]:
        """List the stages that this one builds on, directly or not, each after its own needs."""
        return self._needs.get(name, [])

    def _has_finished(self, name: str) -> bool:
        return name not in self._outdated and done_path(self._folder_of(name), name).exists()

    def _folder_of(self, name: str) -> str:
        return self._other_folders.get(name, self._work)


def _planned_name(name: str) -> str:
    """Return the name under which a stage is planned. `NAME-smoke` is a part of `NAME`."""
    return name.removesuffix("-smoke")
