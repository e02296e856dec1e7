"""Adding a teacher's translations to a prepared folder, as its distilled targets."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock

from fairseq_ext.data.folder import DISTILLED, REFERENCES, PreparedFolder
from fairseq_ext.data.screening import Drops, Screening
from fairseq_ext.data.storage import read_rows, write_rows
from fairseq_ext.errors import InputError
from fairseq_ext.files.display import name_lines
from fairseq_ext.nat.teacher.chunks import ChunkedTranslation, Progress, Shard
from fairseq_ext.runtime.batching import CUT_SHORT, System, translate_rows
from fairseq_ext.runtime.text.faults import Fault
from fairseq_ext.tokenization.special_ids import EOS

logger = logging.getLogger(__name__)

CHUNK = 10_000
"""The lines of a chunk. With another number, the chunks of a stopped run would not fit."""
# How the origin of stored targets starts. Earlier releases dropped nothing, and had neither.
_WITHOUT_LOOPS = "without loops: "
_WITHOUT_COPIES = "without loops or copies: "

_Tokens = list[int]
"""The ids of one translation, ending in end-of-sentence."""


def distill(
    folder: PreparedFolder,
    teacher: System,
    max_tokens: int,
    origin: str,
    shard: Shard,
    screening: Screening,
) -> None:
    """Translate each split of the folder that awaits targets, and store the translations there.

    `origin` names the teacher and its search.
    """
    for split in folder.splits_to_distill():
        _SplitTranslation(folder, split, teacher, max_tokens, origin, screening).run(shard)


class _SplitTranslation(ChunkedTranslation[_Tokens]):
    """The translation of one split of a prepared folder, from token ids to token ids."""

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
        self._sources = folder.sources(split)
        dropped = _WITHOUT_LOOPS if screening.keep_copies else _WITHOUT_COPIES
        self._screened_origin = dropped + origin
        description = f"the teacher's translation of {split}"
        super().__init__(split, description, len(self._sources), CHUNK, screening)

    def run(self, shard: Shard) -> None:
        if self._is_stored():
            logger.info("%s already holds these translations of %s", self._folder.path, self._split)
            return
        self._warn_of_long_sources()
        super().run(shard)

    def _warn_of_long_sources(self) -> None:
        limit = self._teacher.source_limit
        long_lines = np.flatnonzero(self._sources.sizes > limit)
        if len(long_lines) > 0:
            line_numbers = (long_lines + 1).tolist()
            message = "%s, %s: the source has over %d tokens, and gets an empty translation"
            logger.warning(message, self._split, name_lines(line_numbers), limit - 1)

    @cached_property
    def _scratch(self) -> Path:
        return self._folder.scratch(self._split, self._origin)

    def _chunk_path(self, chunk: range) -> Path:
        return self._scratch / f"from-{chunk.start}"

    def _lock(self) -> FileLock:
        return self._folder.lock(".distill.lock")

    def _is_stored(self) -> bool:
        return self._folder.distilled_origin(self._split) == self._screened_origin

    def _translate_lines(self, lines: Sequence[int], progress: Progress) -> list[_Tokens]:
        """Translate the sources with these numbers.

        A translation that reaches the teacher's limit loops or lacks its end, so it is left empty.
        """
        teacher = self._teacher
        sources = [self._sources[line] for line in lines]
        outputs = translate_rows(teacher, sources, self._max_tokens, progress, teacher.workers)
        return [[EOS] if output.cut_short else output.tokens for output in outputs]

    def _translate_chunks(self, chunks: list[range], progress: Progress) -> Iterator[list[_Tokens]]:
        """Yield each chunk's translations. Those that the folder has already are not made again."""
        for chunk, by_line in zip(chunks, self._reusable_translations(chunks), strict=True):
            progress(len(by_line))
            lacking = [line for line in chunk if line not in by_line]
            translations = self._translate_lines(lacking, progress)
            by_line.update(zip(lacking, translations, strict=True))
            yield [by_line[line] for line in chunk]

    def _reusable_translations(self, chunks: list[range]) -> Iterator[dict[int, _Tokens]]:
        """Yield, for each chunk, the translations that the folder has from this teacher already.

        They are in targets that were screened in another way or not at all, or in a chunk of an
        earlier release. That put the reference in place of a translation that did not end, so no
        translation that equals its reference is taken over.
        """
        folder = self._folder
        split = self._split
        references = None
        if folder.has_references(split):
            references = folder.targets(split, REFERENCES)
        own_origins = (self._origin, _WITHOUT_LOOPS + self._origin, _WITHOUT_COPIES + self._origin)
        stored_targets = None
        if folder.distilled_origin(split) in own_origins:
            stored_targets = folder.targets(split, DISTILLED)

        def is_reusable(line: int, tokens: _Tokens) -> bool:
            if len(tokens) <= 1:  # It is end-of-sentence alone.
                return False
            return references is None or tokens != references[line].tolist()

        for chunk in chunks:
            old_chunk_path = self._scratch / str(chunk.start)
            earlier: dict[int, _Tokens] = {}
            if old_chunk_path.exists():
                earlier = dict(zip(chunk, self._read_chunks([old_chunk_path]), strict=True))
            elif stored_targets is not None:
                earlier = {line: stored_targets[line].tolist() for line in chunk}
            yield {line: tokens for line, tokens in earlier.items() if is_reusable(line, tokens)}

    def _write_chunk(self, path: Path, translations: list[_Tokens]) -> None:
        path.mkdir()
        write_rows(path / "rows", translations, len(self._folder.target_dictionary))

    def _read_chunks(self, paths: list[Path]) -> Iterator[_Tokens]:
        for path in paths:
            rows = read_rows(path / "rows", self._folder.target_dictionary, ended=True)
            for line in range(len(rows)):
                yield rows[line].tolist()

    def _judge(self, lines: Iterable[int], translations: Iterable[_Tokens]) -> Drops:
        """Find the translations to drop. The teacher is not blamed for too long a source."""
        folder = self._folder
        fits_teacher = self._sources.sizes <= self._teacher.source_limit
        pairs = (
            (line, folder.source_text(self._sources[line].tolist()), folder.target_text(tokens))
            for line, tokens in zip(lines, translations, strict=True)
            if fits_teacher[line]
        )
        return self._screening.find_drops(pairs)

    def _check_drops(self, drops: Drops, description: str) -> None:
        if drops.are_too_many and len(drops.lines_with(Fault.BLANK)) == drops.judged:
            raise InputError(
                f"the teacher ends none of its translations of {self._split}; is the text in its "
                "language, and has the teacher trained for long enough?"
            )
        super()._check_drops(drops, description)

    def _store(self, paths: list[Path], drops: Drops) -> None:
        drops.report(self._description, why_blank=CUT_SHORT)
        targets = drops.empty_rows(self._read_chunks(paths))
        self._folder.store_distilled(self._split, targets, self._screened_origin)
