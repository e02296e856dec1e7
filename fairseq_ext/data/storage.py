"""Rows of integers on disk, as fairseq's indexed datasets."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from fairseq.data import indexed_dataset

from fairseq_ext.files.staging import digest_files

Row = Sequence[int] | np.ndarray


def write_rows(prefix: Path, rows: Iterable[Row], limit: int) -> None:
    """Write rows of integers below `limit` as fairseq's PREFIX.bin and PREFIX.idx."""
    builder = indexed_dataset.make_builder(f"{prefix}.bin", impl="mmap", vocab_size=limit)
    for row in rows:
        builder.add_item(torch.as_tensor(row, dtype=torch.long))
    builder.finalize(f"{prefix}.idx")


def digest_rows(prefix: Path) -> str:
    """The digest of a fairseq dataset, whichever `--dataset-impl` wrote it."""
    files = (Path(f"{prefix}{suffix}") for suffix in (".bin", ".idx"))
    return digest_files([file for file in files if file.is_file()] or [prefix])
