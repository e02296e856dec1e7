"""Writing files so that a reader sees all of one or none of it.

A file or folder is first written as a draft, under a hidden name, and is renamed once it is whole.
"""

import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fairseq_ext.errors import InputError

READ_WRITE_BITS = 0o666
"""The part of a folder's mode that suits a file in it."""

_TAG_LENGTH = 8
ANY_TAG = "?" * _TAG_LENGTH
"""A glob pattern that matches any result of `random_tag`."""

_BLOCK_BYTES = 1 << 20


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds.

    A symbolic link at `path` is replaced, and what it points to stays as it is. What killed
    runs have left of the same `path` is then removed.
    """
    abandoned = _drafts_named(path.parent, path.name)
    with _temporary_draft(path.parent, path.name) as draft:
        yield draft
        _flush_to_disk(draft)
        draft.replace(path)
    for stale in abandoned:
        remove_path(stale)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a new file, as `staged` does, but refuse to replace anything."""
    if path.exists():
        raise InputError(f"{path} already exists; remove it or choose another --out")
    with _staged_with_parents(path.resolve()) as draft:
        yield draft


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder, which becomes `path` if the block succeeds.

    Only an empty folder may be at `path` already, and that keeps its mode.
    """
    folder = path.resolve()
    if folder.exists() and not _is_empty_folder(folder):
        raise InputError(
            f"{path} already exists, and is no empty folder; remove it or choose another --out"
        )
    stage = _staged_in_place if _must_stay(folder) else _staged_with_parents
    old_mode = None
    with stage(folder) as draft:
        draft.mkdir()
        yield draft
        if folder.exists():
            old_mode = folder.stat().st_mode
    if old_mode is not None and folder.stat().st_mode != old_mode:
        folder.chmod(old_mode)


def _is_empty_folder(path: Path) -> bool:
    """Whether this is a folder that holds nothing but its own abandoned drafts."""
    return path.is_dir() and set(path.iterdir()) <= _drafts_named(path, path.name)


def _must_stay(folder: Path) -> bool:
    """Whether no rename can replace a folder, or one would leave the shell in a deleted folder."""
    if not folder.exists():
        return False
    return (
        folder.samefile(".")
        or os.path.ismount(folder)
        or not os.access(folder.parent, os.W_OK)
        or any(folder.iterdir())
    )


@contextmanager
def _staged_with_parents(path: Path) -> Iterator[Path]:
    """Stage `path`, and on a failure also take away the parent folders that were made for it."""
    missing_parents = [folder for folder in path.parents if not folder.exists()]
    try:
        with staged(path) as draft:
            yield draft
    except BaseException:
        with suppress(OSError):
            for folder in missing_parents:
                folder.rmdir()
        raise


@contextmanager
def _staged_in_place(folder: Path) -> Iterator[Path]:
    """Yield a draft within an existing folder. Its files then move up, one after another."""
    with _temporary_draft(folder, folder.name) as draft:
        yield draft
        _flush_to_disk(draft)
        _move_contents(draft, folder)
    for stale in _drafts_named(folder, folder.name):
        remove_path(stale)


def _move_contents(draft: Path, folder: Path) -> None:
    """Move all that the draft holds into the folder, or leave none of it there."""
    names = [file.name for file in draft.iterdir()]
    for name in names:
        if (folder / name).exists():
            raise InputError(f"{folder / name} has appeared meanwhile; choose another --out")
    try:
        for name in names:
            (draft / name).replace(folder / name)
    except BaseException:
        for name in names:
            remove_path(folder / name)
        raise


@contextmanager
def _temporary_draft(folder: Path, name: str) -> Iterator[Path]:
    """Yield an unused hidden path in the folder, and in the end remove whatever is still there."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder.resolve() / f".{name}-partial-{random_tag()}"
    try:
        yield draft
    finally:
        remove_path(draft)


def random_tag() -> str:
    """Make a few characters that set a file's name apart from those of other runs."""
    return uuid.uuid4().hex[:_TAG_LENGTH]


def find_drafts(folder: Path, pattern: str) -> set[Path]:
    """Find the unfinished files and folders whose final names would match a glob pattern."""
    return set(folder.glob(f".{pattern}-partial-{ANY_TAG}"))


def _drafts_named(folder: Path, name: str) -> set[Path]:
    return find_drafts(folder, glob.escape(name))


def _flush_to_disk(draft: Path) -> None:
    """Bring a draft's files to the disk, with the mode that the umask gives.

    Some libraries write private files.
    """
    usual_mode = draft.stat().st_mode & READ_WRITE_BITS
    files = draft.rglob("*") if draft.is_dir() else [draft]
    for file in files:
        if not file.is_file():
            continue
        with suppress(OSError):  # Some file systems have no modes.
            file.chmod(usual_mode)
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def remove_path(path: Path) -> None:
    """Remove a file or a whole folder, if it is there. Of a symbolic link, only the link goes."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def explain_write_errors(out: Path) -> Iterator[None]:
    """Turn any error of the block into a one-line message that `out` cannot be written.

    Libraries such as torch and ONNX Runtime report a full disk with exceptions of their own.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error.__context__ or error)
        first_line = cause.partition("\n")[0]
        raise InputError(f"cannot write {out} ({first_line}); is the disk full?") from None


def digest_files(paths: Iterable[Path]) -> str:
    """Compute the SHA-256 digest of the files' contents, one after the other."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()
