"""The link format, `source-target` counted from 0, and the way from links to fertilities."""

import logging
import re
from collections.abc import Iterable

import numpy as np

from fairseq_ext.align.corpus import Corpus, Ragged
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import name_lines
from fairseq_ext.ops.fertility import MAX_FERTILITY

logger = logging.getLogger(__name__)

_LINK = re.compile(r"([0-9]+)-([0-9]+)")
_MOST_RESPELT = 0.01
"""The share of sources that may be shorter than their links, since `prepare` respells some."""


def format_links(sources: np.ndarray) -> str:
    """One line of links, from each target token's source position."""
    return " ".join(f"{i}-{j}" for j, i in enumerate(sources.tolist()) if i >= 0)


def parse_links(lines: Iterable[str], corpus: Corpus, pairs: Iterable[int], name: str) -> Ragged:
    """Read a line for each of `pairs`. Of a target's links, the one nearest the diagonal stays."""
    alignment = corpus.blank_alignment()
    respelt: list[int] = []
    for number, (pair, line) in enumerate(zip(pairs, lines, strict=True), 1):
        sources = len(corpus.sources[pair])
        targets = len(corpus.targets[pair])
        links: list[tuple[float, int, int]] = []
        for link in line.split():
            match = _LINK.fullmatch(link)
            if not match:
                raise InputError(f"{name}, line {number}: '{link}' is not a link such as 0-1")
            i = int(match[1])
            j = int(match[2])
            if i >= sources and j < targets and len(respelt) + 1 <= _MOST_RESPELT * len(corpus):
                respelt.append(number)
                links.clear()
                break
            if i >= sources or j >= targets:
                raise InputError(
                    f"{name}, line {number}: link {link} does not fit {sources} source and "
                    f"{targets} target tokens; links must be source-target, from 0, on the same "
                    "subwords"
                )
            links.append((abs((2 * i + 1) * targets - (2 * j + 1) * sources), i, j))
        row = alignment[pair]
        for _, i, j in sorted(links, reverse=True):
            row[j] = i
    if respelt:
        message = "%s has links past the source's end at %s; those pairs follow the diagonal"
        logger.warning(message, name, name_lines(respelt))
    return alignment


def fertilities(sources: np.ndarray, source_length: int) -> np.ndarray | None:
    """Count each source token's links, so that the counts sum to the target's length.

    An unlinked target token follows its nearest linked neighbour, or the diagonal if there is none.
    What exceeds the highest fertility moves to the nearest source tokens that have room.

    Args:
        sources: [target] source positions, -1 where unlinked.

    Returns:
        [source_length], or None if the source is too short to yield the target.
    """
    length = len(sources)
    if length > MAX_FERTILITY * source_length:
        return None
    linked = np.flatnonzero(sources >= 0)
    if len(linked) < length:
        position = np.arange(length)
        if len(linked):
            sources = sources[linked[np.abs(position[:, None] - linked).argmin(axis=1)]]
        else:
            sources = (2 * position + 1) * source_length // (2 * length)
    counts = np.bincount(sources, minlength=source_length)
    for full in np.flatnonzero(counts > MAX_FERTILITY):
        for other in np.argsort(np.abs(np.arange(source_length) - full), kind="stable")[1:]:
            moved = max(min(counts[full] - MAX_FERTILITY, MAX_FERTILITY - counts[other]), 0)
            counts[other] += moved
            counts[full] -= moved
    return counts
