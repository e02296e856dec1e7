"""Adding a teacher's translations to a prepared folder, in chunks that outlast a stopped run."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq_ext.data.folder import DISTILLED, REFERENCES, PreparedFolder
from fairseq_ext.data.screening import Drops, Screening
from fairseq_ext.data.storage import Row, read_rows, write_rows
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import staged
from fairseq_ext.files.text import name_lines
from fairseq_ext.runtime.batching import CUT_SHORT, System, translate_rows
from fairseq_ext.runtime.text.faults import Fault
from fairseq_ext.tokenization.special_ids import EOS

logger = logging.getLogger(__name__)

CHUNK = 10_000
# How the origin of stored targets starts. Earlier releases dropped nothing, and had neither.
_WITHOUT_LOOPS = "without loops: "
_WITHOUT_COPIES = "without loops or copies: "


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


def distill(
    folder: PreparedFolder,
    teacher: System,
    max_tokens: int,
    origin: str,
    shard: Shard,
    screening: Screening,
) -> None:
    """Translate all that awaits it. `origin` names the teacher and its search."""
    for split in folder.awaiting_targets():
        _Distillation(folder, split, teacher, max_tokens, origin, screening).run(shard)


class _Distillation:
    """The work on one split.

    A chunk keeps what the teacher wrote, and is empty only where that did not end. Loops and copies
    are dropped when the chunks are joined, so a run that they stop loses no work.
    """

    def __init__(
        self,
        folder: PreparedFolder,
        split: str,
        teacher: System,
        max_tokens: int,
        origin: str,
        screening: Screening,
    ) -> None:
        self._folder = folder
        self._split = split
        self._teacher = teacher
        self._max_tokens = max_tokens
        self._origin = origin
        self._screening = screening
        self._sources = folder.sources(split)
        self._scratch = folder.scratch(split, origin)
        self._place = f"the teacher's translation of {split}"
        dropped = _WITHOUT_LOOPS if screening.keep_copies else _WITHOUT_COPIES
        self._screened_origin = dropped + origin

    def run(self, shard: Shard) -> None:
        """Translate this shard's chunks. The shard that finishes last stores the targets."""
        folder = self._folder
        if self._is_stored():
            logger.info("%s already holds these translations of %s", folder.path, self._split)
            return
        self._name_long_sources()
        lines = range(len(self._sources))
        chunks = [lines[start : start + CHUNK] for start in lines[::CHUNK]]
        mine = chunks[shard.number :: shard.total]
        if pending := [chunk for chunk in mine if not self._path(chunk).exists()]:
            self._try_teacher()
            self._write_chunks(pending)
        with folder.lock(".distill.lock"):
            if self._is_stored():
                return
            if missing := sum(not self._path(chunk).exists() for chunk in chunks):
                message = "this shard has done %s; the others have %d chunks to go"
                logger.info(message, self._split, missing)
                return
            self._store(chunks)
            shutil.rmtree(self._scratch)

    def _is_stored(self) -> bool:
        return self._folder.distilled_origin(self._split) == self._screened_origin

    def _path(self, chunk: range) -> Path:
        return self._scratch / f"from-{chunk.start}"

    def _name_long_sources(self) -> None:
        limit = self._teacher.source_limit
        if long := (np.flatnonzero(self._sources.sizes > limit) + 1).tolist():
            message = "%s, %s: the source has over %d tokens, and gets an empty translation"
            logger.warning(message, self._split, name_lines(long), limit - 1)

    def _try_teacher(self) -> None:
        """Stop before the long work if too many translations of a sample would be dropped."""
        if lines := self._screening.trial_lines(len(self._sources)):
            with tqdm(desc="trying the teacher", total=len(lines), unit=" sentences") as bar:
                rows = self._translate(lines, bar.update)
            self._check(self._judge(lines, rows), f"in a trial, {self._place}")

    def _translate(self, lines: Sequence[int], progress: Callable[[int], object]) -> list[Row]:
        """A translation that reaches the teacher's limit loops or lacks its end, so it is empty."""
        teacher = self._teacher
        sources = [self._sources[line] for line in lines]
        outputs = translate_rows(teacher, sources, self._max_tokens, progress, teacher.workers)
        return [[EOS] if output.cut_short else output.tokens for output in outputs]

    def _write_chunks(self, chunks: list[range]) -> None:
        with tqdm(desc=self._split, total=sum(map(len, chunks)), unit=" sentences") as bar:
            for chunk, rows in zip(chunks, self._earlier_rows(chunks), strict=True):
                bar.update(len(rows))
                lacking = [line for line in chunk if line not in rows]
                rows.update(zip(lacking, self._translate(lacking, bar.update), strict=True))
                with staged(self._path(chunk)) as draft:
                    draft.mkdir()
                    ordered = (rows[line] for line in chunk)
                    write_rows(draft / "rows", ordered, len(self._folder.target_dictionary))

    def _earlier_rows(self, chunks: list[range]) -> Iterator[dict[int, Row]]:
        """Yield, for each chunk, the translations that the folder has from this teacher already.

        They are in targets that were screened in another way or not at all, or in a chunk of an
        earlier release. That put the reference in place of a translation that did not end, so no
        row that equals its reference is taken over.
        """
        folder = self._folder
        split = self._split
        references = folder.targets(split, REFERENCES) if folder.has_references(split) else None
        origins = [start + self._origin for start in ("", _WITHOUT_LOOPS, _WITHOUT_COPIES)]
        stored = None
        if folder.distilled_origin(split) in origins:
            stored = folder.targets(split, DISTILLED)
        for chunk in chunks:
            old_chunk = self._scratch / str(chunk.start)
            found: dict[int, Row] = {}
            if old_chunk.exists():
                found = dict(zip(chunk, self._read([old_chunk]), strict=True))
            elif stored is not None:
                found = {line: stored[line].tolist() for line in chunk}
            yield {
                line: row
                for line, row in found.items()
                if len(row) > 1 and (references is None or row != references[line].tolist())
            }

    def _read(self, paths: list[Path]) -> Iterator[list[int]]:
        for path in paths:
            rows = read_rows(path / "rows", self._folder.target_dictionary, ended=True)
            for line in range(len(rows)):
                yield rows[line].tolist()

    def _store(self, chunks: list[range]) -> None:
        paths = [self._path(chunk) for chunk in chunks]
        lines = tqdm(range(len(self._sources)), "checking", unit=" lines")
        drops = self._judge(lines, self._read(paths))
        self._check(drops, self._place)
        drops.report(self._place, why_blank=CUT_SHORT)
        rows = drops.empty_rows(self._read(paths))
        self._folder.store_distilled(self._split, rows, self._screened_origin)

    def _judge(self, lines: Iterable[int], rows: Iterable[Row]) -> Drops:
        """The teacher is not blamed for a source that is too long for it."""
        folder = self._folder
        fits = self._sources.sizes <= self._teacher.source_limit
        pairs = (
            (line, folder.source_text(self._sources[line].tolist()), folder.target_text(row))
            for line, row in zip(lines, rows, strict=True)
            if fits[line]
        )
        return self._screening.judge(pairs)

    def _check(self, drops: Drops, place: str) -> None:
        if drops.are_too_many and len(drops.lines_with(Fault.BLANK)) == drops.judged:
            raise InputError(
                f"the teacher ends none of its translations of {self._split}; is the text in its "
                "language, and has the teacher trained for long enough?"
            )
        drops.check(place)
