"""Adding fertilities, and the links that they come from, to a prepared folder."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from fairseq_ext.align.aligners import Aligner
from fairseq_ext.align.corpus import Corpus, Pair, Ragged
from fairseq_ext.align.links import count_fertilities, parse_links
from fairseq_ext.data.folder import DISTILLED, PreparedFolder
from fairseq_ext.data.order import check_corpus_order
from fairseq_ext.data.storage import Rows, sentence_lengths
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import LineCount, read_lines

logger = logging.getLogger(__name__)


@dataclass
class _Split:
    """One split's share of the corpus that is aligned."""

    name: str
    kind: str
    """Whether its targets are the distilled ones or the references."""
    sources: Rows
    targets: Rows
    pairs: range
    """Its pairs' numbers in the corpus."""
    is_training: bool


class _Links(NamedTuple):
    """An alignment of the corpus, or of its first pairs."""

    alignment: Ragged
    pair_count: int
    origin: str
    """The file or aligner that it comes from."""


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
    splits = _load_splits(folder, folder.choose_targets("train", targets))
    training = [split for split in splits if split.is_training]
    _check_any_pair_is_left(training, folder.path)
    if not (trust_order or folder.is_order_trusted):
        for split in splits:
            _check_order(split, folder.path)
    corpus = Corpus(_read_pairs(splits))

    # Each split takes its links from the first of these that covers it.
    candidates = []
    if links:
        training_pairs = sum(len(split.pairs) for split in training)
        candidates.append(_read_links(links, corpus, training_pairs))
    if not candidates or candidates[0].pair_count < len(corpus):
        candidates.append(_Links(aligner.align(corpus), len(corpus), aligner.name))
    for split in splits:
        covering = [found for found in candidates if split.pairs.stop <= found.pair_count]
        _store_split(folder, split, corpus, covering[0])


def _load_splits(folder: PreparedFolder, training_kind: str) -> list[_Split]:
    """Open the training splits, and after them the validation splits."""
    training = folder.with_extra("train", training_kind)
    kinds = dict.fromkeys(training, training_kind)
    for name in folder.splits():
        if name.startswith("valid"):
            kinds[name] = folder.scored_against(name)
    logger.info("targets to align: %s", kinds)

    splits = []
    start = 0
    for name, kind in kinds.items():
        sources = folder.sources(name)
        targets = folder.targets(name, kind)
        pairs = range(start, start + len(sources))
        splits.append(_Split(name, kind, sources, targets, pairs, is_training=name in training))
        start = pairs.stop
    return splits


def _check_any_pair_is_left(training: list[_Split], folder: Path) -> None:
    """Refuse a folder in which no training pair has text on both sides."""
    for split in training:
        has_source = sentence_lengths(split.sources) > 0
        has_target = sentence_lengths(split.targets) > 0
        if (has_source & has_target).any():
            return
    total = sum(len(split.pairs) for split in training)
    if training[0].kind == DISTILLED:
        raise InputError(
            f"all {total} training pairs of {folder} were dropped, so there is nothing to align; "
            "distil with a better teacher"
        )
    raise InputError(
        f"all {total} training pairs of {folder} have an empty side, so there is nothing to align; "
        "check the text, and prepare the folder again"
    )


def _check_order(split: _Split, folder: Path) -> None:
    """Refuse a split whose pairs are out of order.

    A teacher's lengths may follow nothing, if it is weak or summarises, and yet be in order.
    """
    check_corpus_order(
        sentence_lengths(split.sources),
        sentence_lengths(split.targets),
        f"the {split.name} split of {folder}",
        only_shifts=split.kind == DISTILLED,
    )


def _read_pairs(splits: list[_Split]) -> Iterator[Pair]:
    """Yield all pairs without their end-of-sentence, which needs no aligning."""
    for split in splits:
        for line in tqdm(range(len(split.sources)), "reading", unit=" pairs"):
            source = split.sources[line].tolist()
            target = split.targets[line].tolist()
            yield source[:-1], target[:-1]


def _read_links(path: Path, corpus: Corpus, training_pairs: int) -> _Links:
    """Read a file of links, for the training pairs or for the whole corpus."""
    lines = list(read_lines(path))
    line_count = LineCount.of(lines)
    if line_count.fits(training_pairs):
        pair_count = training_pairs
    elif line_count.fits(len(corpus)):
        pair_count = len(corpus)
    else:
        raise InputError(
            f"{path} has {line_count}, but there are {training_pairs} training pairs, "
            f"or {len(corpus)} with the validation pairs; it needs one line for each"
        )
    del lines[pair_count:]
    # The links of a translation that has since been dropped have nothing to point to.
    for pair in np.flatnonzero(corpus.targets.lengths[:pair_count] == 0):
        lines[pair] = ""
    _check_blank_lines(lines, corpus, path)
    alignment = parse_links(lines, corpus, range(pair_count), str(path))
    return _Links(alignment, pair_count, f"links from {path}")


def _check_blank_lines(lines: list[str], corpus: Corpus, path: Path) -> None:
    """Warn of pairs that could have links and have none. Refuse the file if most are so."""
    pairs = corpus.alignable_pairs()
    pairs = pairs[pairs < len(lines)]
    blank = sum(not lines[pair] for pair in pairs)
    if blank > len(pairs) / 2:
        raise InputError(
            f"{path} is blank for {blank} of {len(pairs)} pairs; run its aligner again"
        )
    if blank:
        logger.warning(
            "%s is blank for %d pairs, which are aligned along the diagonal", path, blank
        )


def _store_split(folder: PreparedFolder, split: _Split, corpus: Corpus, links: _Links) -> None:
    """Store a split's fertilities, and for a training split its links too."""
    fertilities = _fertility_rows(split, corpus, links.alignment)
    folder.store_fertilities(split.name, split.kind, fertilities, links.origin)
    if split.is_training:
        # Stored positions count from 1, so that 0 is no link. End-of-sentence has none.
        positions = (np.append(links.alignment[pair] + 1, 0) for pair in split.pairs)
        limit = int(corpus.sources.lengths.max()) + 1
        folder.store_links(split.name, split.kind, positions, limit, links.origin)


def _fertility_rows(split: _Split, corpus: Corpus, alignment: Ragged) -> Iterator[np.ndarray]:
    """Yield each pair's fertilities with 1 for end-of-sentence, or only zeros if none can fit."""
    unfit = 0
    for pair in tqdm(split.pairs, f"{split.name} fertilities", unit=" pairs"):
        source_length = len(corpus.sources[pair])
        fertilities = count_fertilities(alignment[pair], source_length)
        if fertilities is None:
            unfit += 1
            yield np.zeros(source_length + 1, np.int64)
        else:
            yield np.append(fertilities, 1)
    if unfit:
        logger.warning("%d %s pairs have too short a source for their target", unfit, split.name)
