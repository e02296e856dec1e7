"""Adding fertilities, and the links that they come from, to a prepared folder."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq_ext.align.aligners import Aligner
from fairseq_ext.align.corpus import Corpus, Pair, Ragged
from fairseq_ext.align.links import fertilities, parse_links
from fairseq_ext.data.folder import DISTILLED, PreparedFolder
from fairseq_ext.data.order import check_corpus_order
from fairseq_ext.data.storage import Rows
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import Extent, read_lines

logger = logging.getLogger(__name__)


def align_folder(
    folder: PreparedFolder,
    aligner: Aligner,
    targets: str,
    links: Path | None = None,
    trust_order: bool = False,
) -> None:
    """Align the training targets and the validation references in one run.

    `links` may cover the training pairs alone, the extra ones last, or the validation pairs too.
    """
    splits = folder.splits()
    kind = folder.choose_targets("train", targets)
    kinds = dict.fromkeys(training := folder.with_extra("train", kind), kind)
    kinds |= {split: folder.scored_against(split) for split in splits if split.startswith("valid")}
    logger.info("targets to align: %s", kinds)
    data = {split: (folder.sources(split), folder.targets(split, kinds[split])) for split in kinds}
    if not (trust_order or folder.is_order_trusted):
        for split, sides in data.items():
            _check_order(*sides, kinds[split], f"the {split} split of {folder.path}")
    corpus = Corpus(pair for rows in data.values() for pair in _pairs(*rows))

    covered = 0
    given = corpus.blank_alignment()
    found = None
    if links:
        covered, given = _read_links(links, corpus, sum(len(data[s][0]) for s in training))
    if covered < len(corpus):
        found = aligner(corpus)

    start = 0
    for split, (sources, _) in data.items():
        if found is None or start < covered:
            alignment = given
            origin = f"links from {links}"
        else:
            alignment = found
            origin = aligner.name
        pairs = range(start, start + len(sources))
        folder.store_fertilities(
            split, kinds[split], _rows(corpus, alignment, pairs, split), origin
        )
        if split in training:
            rows = (np.append(alignment[pair] + 1, 0) for pair in pairs)
            folder.store_links(split, kind, rows, int(corpus.sources.lengths.max()) + 1, origin)
        start = pairs.stop


def _check_order(sources: Rows, targets: Rows, kind: str, place: str) -> None:
    """A teacher's lengths may follow nothing, if it is weak or summarises, and yet be in order."""
    check_corpus_order(sources.sizes - 1, targets.sizes - 1, place, only_shifts=kind == DISTILLED)


def _pairs(sources: Rows, targets: Rows) -> Iterator[Pair]:
    """The pairs without their end-of-sentence, which needs no aligning."""
    for i in tqdm(range(len(sources)), "reading", unit=" pairs"):
        yield sources[i].tolist()[:-1], targets[i].tolist()[:-1]


def _read_links(path: Path, corpus: Corpus, training_pairs: int) -> tuple[int, Ragged]:
    lines = list(read_lines(path))
    extent = Extent.of(lines)
    if not (counts := [n for n in (len(corpus), training_pairs) if extent.fits(n)]):
        raise InputError(
            f"{path} has {extent}, but there are {training_pairs} training pairs, "
            f"or {len(corpus)} with the validation pairs; it needs one line for each"
        )
    del lines[counts[-1] :]
    # The links of a translation that has since been dropped have nothing to point to.
    for pair in np.flatnonzero(corpus.targets.lengths[: len(lines)] == 0):
        lines[pair] = ""
    pairs = corpus.alignable()
    pairs = pairs[pairs < len(lines)]
    blank = sum(not lines[i] for i in pairs)
    if 2 * blank > len(pairs):
        raise InputError(
            f"{path} is blank for {blank} of {len(pairs)} pairs; run its aligner again"
        )
    if blank:
        logger.warning(
            "%s is blank for %d pairs, which are aligned along the diagonal", path, blank
        )
    return len(lines), parse_links(lines, corpus, range(len(lines)), str(path))


def _rows(corpus: Corpus, alignment: Ragged, pairs: range, split: str) -> Iterator[np.ndarray]:
    unfit = 0
    for pair in tqdm(pairs, f"{split} fertilities", unit=" pairs"):
        length = len(corpus.sources[pair])
        counts = fertilities(alignment[pair], length)
        unfit += counts is None
        yield np.zeros(length + 1, np.int64) if counts is None else np.append(counts, 1)
    if unfit:
        logger.warning("%d %s pairs have too short a source for their target", unfit, split)
