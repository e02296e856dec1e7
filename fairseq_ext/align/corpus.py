"""The aligners' input: sentence pairs as integer ids, in flat arrays."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import read_lines

Pair = tuple[list[int], list[int]]
"""The ids of a source, and those of its target."""

MAX_LENGTH = 2048
"""Aligning a pair takes time and memory in proportion to the product of its lengths."""
UNLINKED = -1
"""In an alignment, the source position of a target token that has no link."""
SEPARATOR = "|||"


@dataclass
class Ragged:
    """Rows of differing length: row i is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def flat_indices(self, rows: np.ndarray, length: int) -> np.ndarray:
        """Find where in `values` some rows of the same length are: [rows, length]."""
        return self.offsets[rows, None] + np.arange(length)


class Corpus:
    """Sentence pairs, numbered from 0."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        source_ids = array("i")
        target_ids = array("i")
        source_offsets = array("q", [0])
        target_offsets = array("q", [0])
        for source, target in pairs:
            source_ids.extend(source)
            target_ids.extend(target)
            source_offsets.append(len(source_ids))
            target_offsets.append(len(target_ids))
        self.sources = Ragged(np.asarray(source_ids), np.asarray(source_offsets))
        self.targets = Ragged(np.asarray(target_ids), np.asarray(target_offsets))

    def __len__(self) -> int:
        return len(self.sources)

    def alignable_pairs(self) -> np.ndarray:
        """Find the numbers of the pairs that have no empty or overlong side."""
        shorter_side = np.minimum(self.sources.lengths, self.targets.lengths)
        longer_side = np.maximum(self.sources.lengths, self.targets.lengths)
        return np.flatnonzero((shorter_side > 0) & (longer_side <= MAX_LENGTH))

    def blank_alignment(self) -> Ragged:
        """Make an alignment without any link.

        An alignment has a row for each pair, with the source position of each target token.
        """
        positions = np.full(len(self.targets.values), UNLINKED, np.int32)
        return Ragged(positions, self.targets.offsets)


def read_pairs(path: Path) -> Iterator[Pair]:
    """Read lines of `source ||| target`, and number their words. A blank line is an empty pair."""
    ids: dict[str, int] = {}
    for number, line in enumerate(read_lines(path), 1):
        words = _split_words(line)
        separators = words.count(SEPARATOR)
        if separators != 1:
            raise InputError(
                f"{path}, line {number}: found {separators} separators; "
                "a line must read 'source ||| target'"
            )
        row = [ids.setdefault(word, len(ids)) for word in words]
        middle = words.index(SEPARATOR)
        yield row[:middle], row[middle + 1 :]


def _split_words(line: str) -> list[str]:
    """Split a line into words. A separator needs no spaces, unless another one has them."""
    words = line.split()
    if not words:
        return [SEPARATOR]
    if SEPARATOR in words:
        return words
    return line.replace(SEPARATOR, f" {SEPARATOR} ").split()
