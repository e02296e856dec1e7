"""The loop of a distillation: a long text in chunks, which shards share and a stopped run keeps."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock
from tqdm import tqdm

from fairseq_ext.data.screening import Drops, Screening
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import staged

logger = logging.getLogger(__name__)

Translation = TypeVar("Translation")
"""One sentence, as token ids or as text."""
Progress = Callable[[int], object]
"""It is told how many more sentences have been translated."""


@dataclass(frozen=True)
class Shard:
    """One of `total` processes, which takes every `total`-th chunk."""

    number: int
    total: int

    def __post_init__(self) -> None:
        if not 0 <= self.number < self.total:
            raise InputError(
                f"--shard-id must be between 0 and {self.total - 1}, got {self.number}"
            )


class ChunkedTranslation(ABC, Generic[Translation]):
    """A teacher's translation of one text. A subclass translates, and gives the files their form.

    A chunk is a range of line numbers, counted from 0. Its file keeps all that the teacher wrote.
    Loops and copies are judged only when the chunks are joined, so a run that they stop loses no
    work.
    """

    def __init__(
        self, name: str, description: str, line_count: int, chunk_size: int, screening: Screening
    ) -> None:
        """`name` labels the progress bar, and `description` names the result in messages."""
        self._name = name
        self._description = description
        self._lines = range(line_count)
        self._chunk_size = chunk_size
        self._screening = screening

    def run(self, shard: Shard) -> None:
        """Translate the chunks that this shard lacks. The shard that finishes last joins all."""
        starts = self._lines[:: self._chunk_size]
        chunks = [self._lines[start : start + self._chunk_size] for start in starts]
        pending = self._unwritten(chunks[shard.number :: shard.total])
        if pending:
            self._try_sample()
            self._write_chunks(pending)

        with self._lock():
            if self._is_stored():
                return
            missing = self._unwritten(chunks)
            if missing:
                message = "this shard has done %s; the others have %d chunks to go"
                logger.info(message, self._name, len(missing))
                return
            self._join(chunks)
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _unwritten(self, chunks: list[range]) -> list[range]:
        return [chunk for chunk in chunks if not self._chunk_path(chunk).exists()]

    def _try_sample(self) -> None:
        """Stop before the long work if too many translations of a sample would be dropped."""
        lines = self._screening.trial_lines(len(self._lines))
        if not lines:
            return
        with tqdm(desc="trying the teacher", total=len(lines), unit=" sentences") as bar:
            translations = self._translate_lines(lines, bar.update)
        drops = self._judge(lines, translations)
        self._check_drops(drops, f"in a trial, {self._description}")

    def _write_chunks(self, chunks: list[range]) -> None:
        line_count = sum(len(chunk) for chunk in chunks)
        with tqdm(desc=self._name, total=line_count, unit=" sentences") as bar:
            translated_chunks = self._translate_chunks(chunks, bar.update)
            for chunk, translations in zip(chunks, translated_chunks, strict=True):
                with staged(self._chunk_path(chunk)) as draft:
                    self._write_chunk(draft, translations)

    def _join(self, chunks: list[range]) -> None:
        """Store the whole translation, unless too much of it would be dropped."""
        paths = [self._chunk_path(chunk) for chunk in chunks]
        lines = tqdm(self._lines, "checking", unit=" lines")
        drops = self._judge(lines, self._read_chunks(paths))
        self._check_drops(drops, self._description)
        self._store(paths, drops)

    def _check_drops(self, drops: Drops, description: str) -> None:
        drops.check(description)

    @property
    @abstractmethod
    def _scratch(self) -> Path:
        """The folder of the chunks. Another text, teacher or search has another."""

    @abstractmethod
    def _chunk_path(self, chunk: range) -> Path:
        """Name a chunk's file. Earlier releases have left chunks under these names."""

    @abstractmethod
    def _lock(self) -> FileLock:
        """Return the lock under which one shard at a time tries to join the chunks."""

    @abstractmethod
    def _is_stored(self) -> bool:
        """Tell whether the whole translation is there, as it is once another shard has joined."""

    @abstractmethod
    def _translate_lines(self, lines: Sequence[int], progress: Progress) -> list[Translation]:
        """Translate the sources with these numbers, which ascend."""

    @abstractmethod
    def _translate_chunks(
        self, chunks: list[range], progress: Progress
    ) -> Iterator[list[Translation]]:
        """Yield each chunk's translations as soon as they are made."""

    @abstractmethod
    def _write_chunk(self, path: Path, translations: list[Translation]) -> None:
        """Write one chunk's translations, as a file or a folder."""

    @abstractmethod
    def _read_chunks(self, paths: list[Path]) -> Iterator[Translation]:
        """Yield the translations in these chunks, line by line."""

    @abstractmethod
    def _judge(self, lines: Iterable[int], translations: Iterable[Translation]) -> Drops:
        """Find the translations to drop, among those of these lines."""

    @abstractmethod
    def _store(self, paths: list[Path], drops: Drops) -> None:
        """Write the whole translation from its chunks."""
