"""Rows of integers on disk, as fairseq's indexed datasets."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import ConcatDataset, Dictionary, data_utils, indexed_dataset

from fairseq_ext.compat.damaged_data import check_tokens, damaged, read_layout
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import digest_files

Row = Sequence[int] | np.ndarray | torch.Tensor

Rows = Any
"""A fairseq indexed dataset: `rows[i]` is a tensor, and `rows.sizes` has all the lengths.

`sizes` is a view of a memory map that closes with the dataset, so it must not outlive `rows`.
"""


class _LegacyRows(indexed_dataset.IndexedDataset):
    """The format of `--dataset-impl lazy` and `cached`.

    The stock readers must be told their rows beforehand, or keep a file open whose position the
    loader's workers would share.
    """

    def __getitem__(self, i: int) -> torch.Tensor:
        self.check_index(i)
        start = int(self.data_offsets[i]) * self.element_size
        row = np.fromfile(f"{self.path}.bin", self.dtype, self.sizes[i], offset=start)
        return torch.from_numpy(row.astype(np.int64) - 1)


def has_rows(prefix: Path) -> bool:
    """Whether any file of a dataset is there. `read_rows` names one that is missing."""
    return any(Path(f"{prefix}{end}").is_file() for end in ("", ".idx", ".bin"))


def read_rows(prefix: Path, dictionary: Dictionary | None = None, ended: bool = False) -> Rows:
    """The dataset, whichever `--dataset-impl` wrote it. If `ended`, its rows are sentences."""
    if indexed_dataset.infer_dataset_impl(str(prefix)) in ("raw", "huffman"):
        return data_utils.load_indexed_dataset(str(prefix), dictionary)
    tokens, offsets, shift = layout = read_layout(prefix)
    if len(tokens) == 0:
        raise InputError(f"{prefix}.bin holds no text; make the folder again")
    if dictionary is not None:
        check_tokens(prefix, layout, dictionary)
    if dictionary is not None and ended:
        (unended,) = np.nonzero(tokens[offsets[1:] - 1] != dictionary.eos() + shift)
        if len(unended):
            raise damaged(f"{prefix}.bin", f"its line {unended[0] + 1} has no end-of-sentence")
    return (_LegacyRows if shift else indexed_dataset.MMapIndexedDataset)(str(prefix))


def joined_rows(parts: Iterable[Rows]) -> Rows:
    """One after another."""
    first, *rest = parts
    return ConcatDataset([first, *rest]) if rest else first


def tokens_in(rows: Rows, limit: int) -> torch.Tensor:
    """Each integer that a row holds, once and in order. All are below `limit`."""
    found = np.zeros(limit, bool)
    for line in range(len(rows)):
        found[rows[line].numpy()] = True
    return torch.from_numpy(np.flatnonzero(found))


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
