"""The aligners' input: sentence pairs as integer ids, in flat arrays."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import read_lines

Pair = tuple[list[int], list[int]]

MAX_LENGTH = 2048
"""Aligning a pair takes time and memory in proportion to the product of its lengths."""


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


class Corpus:
    def __init__(self, pairs: Iterable[Pair]) -> None:
        values = (array("i"), array("i"))
        offsets = (array("q", [0]), array("q", [0]))
        for pair in pairs:
            for side, sentence in enumerate(pair):
                values[side].extend(sentence)
                offsets[side].append(len(values[side]))
        self.sources, self.targets = (
            Ragged(np.asarray(values[side]), np.asarray(offsets[side])) for side in (0, 1)
        )

    def __len__(self) -> int:
        return len(self.sources)

    def alignable(self) -> np.ndarray:
        """The numbers of the pairs that have no empty or overlong side."""
        lengths = np.stack([self.sources.lengths, self.targets.lengths])
        return np.flatnonzero(((lengths > 0) & (lengths <= MAX_LENGTH)).all(axis=0))

    def blank_alignment(self) -> Ragged:
        """An alignment holds, for each target token, the position of its source token or -1."""
        return Ragged(np.full(len(self.targets.values), -1, np.int32), self.targets.offsets)


def read_pairs(path: Path) -> Iterator[Pair]:
    """Read lines of `source ||| target`. A blank line is an empty pair."""
    ids: dict[str, int] = {}
    for number, line in enumerate(read_lines(path), 1):
        words = line.split() or ["|||"]
        if "|||" not in words:
            words = line.replace("|||", " ||| ").split()
        if words.count("|||") != 1:
            raise InputError(
                f"{path}, line {number}: found {words.count('|||')} separators; "
                "a line must read 'source ||| target'"
            )
        row = [ids.setdefault(word, len(ids)) for word in words]
        middle = words.index("|||")
        yield row[:middle], row[middle + 1 :]
