"""The link format, `source-target` counted from 0, and the way from links to fertilities."""

import logging
import re
from collections.abc import Iterable

import numpy as np

from fairseq_ext.align.corpus import UNLINKED, Corpus, Ragged
from fairseq_ext.errors import InputError
from fairseq_ext.files.display import name_lines
from fairseq_ext.ops.fertility import MAX_FERTILITY

logger = logging.getLogger(__name__)

_LINK = re.compile(r"([0-9]+)-([0-9]+)")
_MAX_RESPELT_SHARE = 0.01
"""The share of sources that may be shorter than their links, since `prepare` respells some."""


def format_links(positions: np.ndarray) -> str:
    """Write one line of links, from each target token's source position."""
    links = enumerate(positions.tolist())
    return " ".join(f"{source}-{target}" for target, source in links if source != UNLINKED)


def parse_links(lines: Iterable[str], corpus: Corpus, pairs: Iterable[int], name: str) -> Ragged:
    """Build an alignment from a line of links for each of `pairs`. `name` is for messages.

    Of a target token's links, the one nearest the diagonal stays.
    """
    alignment = corpus.blank_alignment()
    max_respelt = _MAX_RESPELT_SHARE * len(corpus)
    respelt_lines: list[int] = []
    for number, (pair, line) in enumerate(zip(pairs, lines, strict=True), 1):
        positions = _parse_line(
            line,
            source_length=len(corpus.sources[pair]),
            target_length=len(corpus.targets[pair]),
            may_be_respelt=len(respelt_lines) + 1 <= max_respelt,
            place=f"{name}, line {number}",
        )
        if positions is None:
            respelt_lines.append(number)
        else:
            alignment[pair][:] = positions
    if respelt_lines:
        logger.warning(
            "%s has links past the source's end at %s; those pairs follow the diagonal",
            name,
            name_lines(respelt_lines),
        )
    return alignment


def _parse_line(
    line: str, source_length: int, target_length: int, may_be_respelt: bool, place: str
) -> list[int] | None:
    """Find each target token's source position, from one line of links.

    If the source `may_be_respelt`, a link past its end gives None and is no error.
    """
    links = []
    for link in line.split():
        match = _LINK.fullmatch(link)
        if not match:
            raise InputError(f"{place}: '{link}' is not a link such as 0-1")
        source = int(match[1])
        target = int(match[2])
        if source >= source_length and target < target_length and may_be_respelt:
            return None
        if source >= source_length or target >= target_length:
            raise InputError(
                f"{place}: link {link} does not fit {source_length} source and {target_length} "
                "target tokens; links must be source-target, from 0, on the same subwords"
            )
        # The gap between the two tokens' centres, as shares of their sentences, in whole numbers.
        off_diagonal = abs((2 * source + 1) * target_length - (2 * target + 1) * source_length)
        links.append((off_diagonal, source, target))

    positions = [UNLINKED] * target_length
    for _, source, target in sorted(links, reverse=True):  # The nearest is written last.
        positions[target] = source
    return positions


def count_fertilities(positions: np.ndarray, source_length: int) -> np.ndarray | None:
    """Count each source token's links, so that the counts sum to the target's length.

    An unlinked target token follows its nearest linked neighbour, or the diagonal if there is none.
    What exceeds the highest fertility moves to the nearest source tokens that have room.

    Args:
        positions: [target] source positions, -1 where unlinked.

    Returns:
        [source_length], or None if the source is too short to yield the target.
    """
    if len(positions) > MAX_FERTILITY * source_length:
        return None
    counts = np.bincount(_link_every_token(positions, source_length), minlength=source_length)
    for overfull in np.flatnonzero(counts > MAX_FERTILITY):
        _move_excess(counts, int(overfull))
    return counts


def _link_every_token(positions: np.ndarray, source_length: int) -> np.ndarray:
    """Give a source position to each target token that has none: [target] -> [target]."""
    target_length = len(positions)
    linked = np.flatnonzero(positions != UNLINKED)
    if len(linked) == target_length:
        return positions
    targets = np.arange(target_length)
    if len(linked) == 0:  # Each takes the source token that lies across from its centre.
        return (2 * targets + 1) * source_length // (2 * target_length)
    distances = np.abs(targets[:, None] - linked)  # [target, linked]
    nearest_linked = linked[distances.argmin(axis=1)]
    return positions[nearest_linked]


def _move_excess(counts: np.ndarray, overfull: int) -> None:
    """Move what one token has over the highest fertility to its nearest neighbours, in place."""
    distances = np.abs(np.arange(len(counts)) - overfull)
    nearest_first = np.argsort(distances, kind="stable")
    for neighbour in nearest_first[1:]:  # The first is the token itself.
        excess = counts[overfull] - MAX_FERTILITY
        room = max(MAX_FERTILITY - counts[neighbour], 0)
        moved = min(excess, room)
        counts[neighbour] += moved
        counts[overfull] -= moved
