"""Rows of integers on disk, as fairseq's indexed datasets."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import ConcatDataset, Dictionary, data_utils, indexed_dataset

from fairseq_ext.compat.damaged_data import Layout, check_tokens, damage_error, read_layout
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import digest_files

Row = Sequence[int] | np.ndarray | torch.Tensor

Rows = Any
"""A fairseq indexed dataset: `rows[i]` is a tensor, and `rows.sizes` has all the lengths.

`sizes` is a view of a memory map that closes with the dataset, so it must not outlive `rows`.
"""


class _LegacyRows(indexed_dataset.IndexedDataset):
    """A dataset of `--dataset-impl lazy` or `cached`, which store each token plus 1.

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
    return any(Path(f"{prefix}{suffix}").is_file() for suffix in ("", ".idx", ".bin"))


def read_rows(prefix: Path, dictionary: Dictionary | None = None, ended: bool = False) -> Rows:
    """Open and check a dataset, whichever `--dataset-impl` wrote it.

    With a `dictionary`, all tokens must be in it. If `ended`, each row must also end in its
    end-of-sentence.
    """
    if indexed_dataset.infer_dataset_impl(str(prefix)) in ("raw", "huffman"):
        return data_utils.load_indexed_dataset(str(prefix), dictionary)
    layout = read_layout(prefix)
    if len(layout.tokens) == 0:
        raise InputError(f"{prefix}.bin holds no text; make the folder again")
    if dictionary is not None:
        check_tokens(prefix, layout, dictionary)
        if ended:
            _check_sentence_ends(prefix, layout, dictionary.eos())
    is_legacy = layout.shift != 0
    if is_legacy:
        return _LegacyRows(str(prefix))
    return indexed_dataset.MMapIndexedDataset(str(prefix))


def _check_sentence_ends(prefix: Path, layout: Layout, eos: int) -> None:
    row_ends = layout.offsets[1:]
    last_tokens = layout.tokens[row_ends - 1]
    unended = np.flatnonzero(last_tokens != eos + layout.shift)
    if len(unended):
        raise damage_error(f"{prefix}.bin", f"its line {unended[0] + 1} has no end-of-sentence")


def joined_rows(parts: Iterable[Rows]) -> Rows:
    """Join datasets into one, which has their rows one after another."""
    datasets = list(parts)
    if len(datasets) == 1:
        return datasets[0]
    return ConcatDataset(datasets)


def sentence_lengths(rows: Rows) -> np.ndarray:
    """Count each row's tokens without its end-of-sentence. The result may outlive `rows`."""
    return rows.sizes - 1


def distinct_tokens(rows: Rows, limit: int) -> torch.Tensor:
    """List each integer that any row holds, once and in order. All must be below `limit`."""
    occurs = np.zeros(limit, bool)
    for line in range(len(rows)):
        occurs[rows[line].numpy()] = True
    return torch.from_numpy(np.flatnonzero(occurs))


def write_rows(prefix: Path, rows: Iterable[Row], limit: int) -> None:
    """Write rows of integers below `limit` as fairseq's PREFIX.bin and PREFIX.idx."""
    builder = indexed_dataset.make_builder(f"{prefix}.bin", impl="mmap", vocab_size=limit)
    for row in rows:
        builder.add_item(torch.as_tensor(row, dtype=torch.long))
    builder.finalize(f"{prefix}.idx")


def digest_rows(prefix: Path) -> str:
    """Compute the digest of a fairseq dataset, whichever `--dataset-impl` wrote it."""
    candidates = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
    files = [file for file in candidates if file.is_file()]
    if not files:  # A `raw` dataset is one text file.
        files = [prefix]
    return digest_files(files)
