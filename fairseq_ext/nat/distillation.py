"""Adding a teacher's translations to a prepared folder, in chunks that outlast a stopped run."""

import logging
import shutil
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.data.storage import read_rows, write_rows
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import staged
from fairseq_ext.files.text import name_lines
from fairseq_ext.runtime.batching import CUT_SHORT, Output, System, translate_rows
from fairseq_ext.runtime.engine import EOS

logger = logging.getLogger(__name__)

CHUNK = 10_000
_FEWEST_JUDGED = 20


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
    folder: PreparedFolder, teacher: System, max_tokens: int, origin: str, shard: Shard
) -> None:
    """Translate all that awaits it. `origin` names the teacher and its search."""
    for split in folder.awaiting_targets():
        _distill_split(folder, split, teacher, max_tokens, origin, shard)


def _distill_split(
    folder: PreparedFolder, split: str, search: System, max_tokens: int, origin: str, shard: Shard
) -> None:
    """The shard that finishes last stores the distilled targets."""
    if folder.distilled_origin(split) == origin:
        logger.info("%s already holds these translations of %s", folder.path, split)
        return
    sources, limit = folder.sources(split), search.source_limit
    if long := (np.flatnonzero(sources.sizes > limit) + 1).tolist():
        logger.warning(
            "%s, %s: the source has over %d tokens, and gets an empty translation",
            split,
            name_lines(long),
            limit - 1,
        )
    scratch, lines = folder.scratch(split, origin), range(len(sources))
    chunks = {scratch / str(start): lines[start : start + CHUNK] for start in lines[::CHUNK]}
    mine = [path for path in list(chunks)[shard.number :: shard.total] if not path.exists()]
    with tqdm(desc=split, total=sum(len(chunks[p]) for p in mine), unit=" sentences") as bar:
        for path in mine:
            window = [sources[i] for i in chunks[path]]
            outputs = translate_rows(search, window, max_tokens, bar.update, search.workers)
            rows = _targets(outputs, chunks[path], folder, split)
            with staged(path) as draft:
                draft.mkdir()
                write_rows(draft / "rows", rows, len(folder.target_dictionary))

    with folder.lock(".distill.lock"):
        if folder.distilled_origin(split) == origin:
            return
        if missing := sum(not path.exists() for path in chunks):
            logger.info("this shard has done %s; the others have %d chunks to go", split, missing)
            return
        stored = (read_rows(path / "rows", folder.target_dictionary, ended=True) for path in chunks)
        folder.store_distilled(split, (s[i] for s in stored for i in range(len(s))), origin)
        shutil.rmtree(scratch)


def _targets(
    outputs: list[Output], lines: range, folder: PreparedFolder, split: str
) -> list[list[int]]:
    """A translation that reaches the teacher's limit loops or lacks its end, so it is no target."""
    rows = [one.tokens for one in outputs]
    cut = {place: lines[place] for place, one in enumerate(outputs) if one.cut_short}
    if not cut:
        return rows
    if len(cut) == len(rows) >= _FEWEST_JUDGED and folder.is_source_only:
        raise InputError(
            f"the teacher ends none of its translations of {split}; is the text in its language?"
        )
    references = folder.targets(split, REFERENCES) if folder.has_references(split) else None
    for place, line in cut.items():
        rows[place] = [EOS] if references is None else references[line].tolist()
    remedy = "training leaves it out" if references is None else "the reference takes its place"
    names = name_lines([line + 1 for line in cut.values()])
    logger.warning("%s, %s: %s; %s", split, names, CUT_SHORT, remedy)
    return rows
