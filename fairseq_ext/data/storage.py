"""Writing files so that a reader sees all of one or none of it."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from fairseq.data import indexed_dataset

from fairseq_ext.errors import InputError

Row = Sequence[int] | np.ndarray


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
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Like `staged`, for a folder that must not replace anything."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists; remove it or choose another --out")
    with staged(path) as draft:
        draft.mkdir()
        yield draft


def write_rows(prefix: Path, rows: Iterable[Row], limit: int) -> None:
    """Write rows of integers below `limit` as fairseq's PREFIX.bin and PREFIX.idx."""
    builder = indexed_dataset.make_builder(f"{prefix}.bin", impl="mmap", vocab_size=limit)
    for row in rows:
        builder.add_item(torch.as_tensor(row, dtype=torch.long))
    builder.finalize(f"{prefix}.idx")


def digest_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def digest_rows(prefix: Path) -> str:
    """The digest of a fairseq dataset, whichever `--dataset-impl` wrote it."""
    files = (Path(f"{prefix}{suffix}") for suffix in (".bin", ".idx"))
    return digest_files([file for file in files if file.is_file()] or [prefix])
