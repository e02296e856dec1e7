"""Translating a list of sentences in batches of like length, with the results in input order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import numpy as np

from fairseq_ext.memory import in_halves
from fairseq_ext.tokenization.special_ids import EOS, PAD

Row = Sequence[int] | np.ndarray
"""Token ids, ending in end-of-sentence."""
_Result = TypeVar("_Result")

GROWTH = 1.2
ROOM = 200
"""A teacher may write so many tokens for each of its source, and so many more."""
_STEP = 4  # Where only rows of one shape share a call, lengths are rounded up to a multiple.


CUT_SHORT = "the output has reached the model's limit, and may lack the end of the source"


class Output(NamedTuple):
    tokens: list[int]
    """With end-of-sentence."""
    cut_short: bool = False
    """Whether it has filled all the room that its model has."""


class System(ABC):
    """A way to translate."""

    source_limit: int
    workers = 1
    """The batches that it can take at once."""
    engine = ""
    """What runs it, if that is another library than a reader would expect."""

    @abstractmethod
    def translate(self, sources: Sequence[Row]) -> list[Output]:
        """The best translation of each source of one batch."""

    def source_width(self, length: int) -> int | None:
        """What a source of this length is padded to, unless its batch decides that."""
        return None


def padded(rows: Sequence[Row], width: int | None = None) -> np.ndarray:
    """[rows, `width` or longest], padded on the right."""
    tokens = np.full((len(rows), width or max(map(len, rows))), PAD, np.int64)
    for place, row in zip(tokens, rows, strict=True):
        place[: len(row)] = row
    return tokens


def rounded_up(length: int, step: int = _STEP) -> int:
    return length + -length % step


def longest_output(source: int, limit: int) -> int:
    """The tokens that a teacher may write, end-of-sentence aside. fairseq would stop at 200."""
    return min(int(GROWTH * source + ROOM), limit - 1)


def by_length(
    lengths: Sequence[int] | np.ndarray, budget: int, most_padding: int | None = None
) -> Iterator[tuple[np.ndarray, int]]:
    """Batches of rows of like length, the longest first, each with its longest length.

    Padded, a batch has at most `budget` tokens, unless it is one row.
    """
    sizes = np.asarray(lengths, np.int64)
    order = np.argsort(-sizes, kind="stable")
    start = 0
    while start < len(order):
        width = int(sizes[order[start]])
        rows = order[start : start + max(budget // max(width, 1), 1)]
        if most_padding is not None:
            rows = rows[(width - sizes[rows]).cumsum() <= most_padding]
        yield rows, width
        start += len(rows)


def in_batches(
    translate: Callable[[list[Row]], list[_Result]],
    sources: Sequence[Row],
    max_tokens: int,
    workers: int = 1,
    progress: Callable[[int], object] = lambda _: None,
    group: Callable[[int], object] = lambda _: None,
) -> list[_Result]:
    """The result for each source. `workers` batches are decoded at a time.

    The lengths within a batch all have the same `group`.
    """
    groups: dict[object, list[int]] = {}
    for i, source in enumerate(sources):
        groups.setdefault(group(len(source)), []).append(i)
    batches = [
        [members[row] for row in rows.tolist()]
        for members in groups.values()
        for rows, _ in by_length([len(sources[i]) for i in members], max_tokens)
    ]
    found: dict[int, _Result] = {}

    def run(batch: list[int]) -> int:
        results = in_halves(translate, [sources[i] for i in batch])
        found.update(zip(batch, results, strict=True))
        return len(batch)

    with ThreadPoolExecutor(workers) if min(workers, len(batches)) > 1 else nullcontext() as pool:
        for count in (pool.map if pool else map)(run, batches):
            progress(count)
    return [found[i] for i in range(len(sources))]


def translate_rows(
    system: System,
    sources: Sequence[Row],
    max_tokens: int,
    progress: Callable[[int], object] = lambda _: None,
    workers: int = 1,
) -> list[Output]:
    """The best translation of each source.

    A source that is empty, or too long for the model, gets an empty translation.
    """
    usable = {i: row for i, row in enumerate(sources) if 1 < len(row) <= system.source_limit}
    progress(len(sources) - len(usable))
    settings = max_tokens, workers, progress, system.source_width
    rows = in_batches(system.translate, [*usable.values()], *settings)
    found = dict(zip(usable, rows, strict=True))
    return [found.get(i) or Output([EOS]) for i in range(len(sources))]
