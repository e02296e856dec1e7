"""Writing files so that a reader sees all of one or none of it."""

import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fairseq_ext.errors import InputError


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds.

    A symbolic link at `path` is replaced, and what it points to stays as it is. What killed
    runs have left of the same `path` is then removed.
    """
    abandoned = _drafts(path.parent, path.name)
    with _draft(path.parent, path.name) as draft:
        yield draft
        _settle(draft)
        draft.replace(path)
    for stale in abandoned:
        remove(stale)


@contextmanager
def _draft(folder: Path, name: str) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder.resolve() / f".{name}-partial-{uuid.uuid4().hex[:8]}"
    try:
        yield draft
    finally:
        remove(draft)


def _drafts(folder: Path, name: str) -> set[Path]:
    return find_drafts(folder, glob.escape(name))


def find_drafts(folder: Path, pattern: str) -> set[Path]:
    """Find the unfinished files and folders whose final names would match a glob pattern."""
    return set(folder.glob(f".{pattern}-partial-{'?' * 8}"))


def _settle(draft: Path) -> None:
    """Bring it to the disk. Some libraries write private files, so each gets the umask's mode."""
    usual = draft.stat().st_mode & 0o666
    for file in draft.rglob("*") if draft.is_dir() else [draft]:
        if file.is_file():
            with suppress(OSError):  # Some file systems have no modes.
                file.chmod(usual)
            with file.open("rb") as stream:
                os.fsync(stream.fileno())


def remove(path: Path) -> None:
    """A file or a whole folder, if it is there. Of a symbolic link, only the link goes."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def _new(path: Path) -> Iterator[Path]:
    """Like `staged`, but a failure also takes away the parent folders that it has made."""
    missing = [folder for folder in path.parents if not folder.exists()]
    try:
        with staged(path) as draft:
            yield draft
    except BaseException:
        with suppress(OSError):
            for folder in missing:
                folder.rmdir()
        raise


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Like `staged`, for a file that must not replace anything."""
    if path.exists():
        raise InputError(f"{path} already exists; remove it or choose another --out")
    with _new(path.resolve()) as draft:
        yield draft


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Like `staged`, for a folder that must not replace anything. An empty one keeps its mode."""
    place = path.resolve()
    if place.exists() and (not place.is_dir() or {*place.iterdir()} - _drafts(place, place.name)):
        raise InputError(
            f"{path} already exists, and is no empty folder; remove it or choose another --out"
        )
    with (_filling if _must_stay(place) else _new)(place) as draft:
        draft.mkdir()
        yield draft
        mode = place.stat().st_mode if place.exists() else None
    if mode is not None and place.stat().st_mode != mode:
        place.chmod(mode)


def _must_stay(folder: Path) -> bool:
    """Whether no rename can replace it, or one would leave the user's shell in a deleted folder."""
    return folder.exists() and (
        folder.samefile(".")
        or os.path.ismount(folder)
        or not os.access(folder.parent, os.W_OK)
        or any(folder.iterdir())
    )


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Like `_new`, with the draft inside the folder. Its files then move up, one after another."""
    with _draft(folder, folder.name) as draft:
        yield draft
        _settle(draft)
        names = [file.name for file in draft.iterdir()]
        if taken := [name for name in names if (folder / name).exists()]:
            raise InputError(f"{folder / taken[0]} has appeared meanwhile; choose another --out")
        try:
            for name in names:
                (draft / name).replace(folder / name)
        except BaseException:
            for name in names:
                remove(folder / name)
            raise
    for stale in _drafts(folder, folder.name):
        remove(stale)


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Libraries such as torch and ONNX Runtime report a full disk with exceptions of their own."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error.__context__ or error).partition("\n")[0]
        raise InputError(f"cannot write {out} ({cause}); is the disk full?") from None


def digest_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
