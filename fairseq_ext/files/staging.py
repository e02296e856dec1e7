"""Writing files so that a reader sees all of one or none of it."""

import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fairseq_ext.errors import InputError


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}-partial-{uuid.uuid4().hex[:8]}")
    try:
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            if file.is_file():
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        _remove(draft)


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft)
    draft.unlink(missing_ok=True)


@contextmanager
def _new(path: Path) -> Iterator[Path]:
    """Once `path` is there no other draft can become it, so those of killed runs are removed."""
    with staged(path) as draft:
        yield draft
    for stale in draft.parent.glob(glob.escape(draft.name.rpartition("-")[0]) + "-" + "?" * 8):
        _remove(stale)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Like `staged`, for a file that must not replace anything."""
    if path.exists():
        raise InputError(f"{path} already exists; remove it or choose another --out")
    with _new(path) as draft:
        yield draft


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Like `staged`, for a folder that must not replace anything."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists; remove it or choose another --out")
    with _new(path) as draft:
        draft.mkdir()
        yield draft


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Libraries such as torch and ONNX Runtime report a full disk with exceptions of their own."""
    try:
        yield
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
