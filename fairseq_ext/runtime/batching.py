"""Translating a list of sentences in batches of like length, with the results in input order."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import groupby
from typing import Any, Protocol, TypeVar

import numpy as np

from fairseq_ext.runtime.engine import EOS, PAD

Row = Sequence[int] | np.ndarray
"""Token ids, ending in end-of-sentence."""
_Result = TypeVar("_Result")

GROWTH, ROOM = 1.2, 200
"""A teacher may write so many tokens for each of its source, and so many more."""
_STEP = 4  # Where only rows of one shape share a call, lengths are rounded up to a multiple.


class CutShort(list[int]):
    """A translation that has filled all the room that its model has."""

    MEANING = "the output has reached the model's limit, and may lack the end of the source"


class System(Protocol):
    """A way to translate."""

    source_limit: int

    def best_rows(self, sources: Sequence[Row]) -> list[list[int]]:
        """The best translation of each source of one batch. Some may be `CutShort`."""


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


def select(encoded: dict[str, Any], sentences: np.ndarray) -> dict[str, Any]:
    """The rows of each array that these sentences need, and in `rows` each one's place there."""
    if len(encoded["tokens"]) == 1:
        return encoded | {"rows": sentences}
    used, rows = np.unique(sentences, return_inverse=True)
    return {name: values[used] for name, values in encoded.items()} | {"rows": rows}


def micro_batches(lengths: np.ndarray, budget: int) -> Iterator[tuple[np.ndarray, int]]:
    """Groups of rows of like length that fit the budget, each with its longest length."""
    order, start = np.argsort(-lengths, kind="stable"), 0
    while start < len(order):
        width = int(lengths[order[start]])
        count = max(budget // width, 1)
        yield order[start : start + count], width
        start += count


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
    batches, lengths = list[list[int]](), list(map(len, sources))
    order = sorted(range(len(sources)), key=lengths.__getitem__)
    for _, members in groupby(order, lambda i: group(lengths[i])):
        batches.append([])
        for i in members:
            if batches[-1] and (len(batches[-1]) + 1) * lengths[i] > max_tokens:
                batches.append([])
            batches[-1].append(i)
    found: dict[int, _Result] = {}

    def run(batch: list[int]) -> int:
        found.update(zip(batch, translate([sources[i] for i in batch]), strict=True))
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
) -> list[list[int]]:
    """The best translation of each source, with its end-of-sentence.

    A source that is empty, or too long for the model, gets an empty translation.
    """
    usable = {i: row for i, row in enumerate(sources) if 1 < len(row) <= system.source_limit}
    progress(len(sources) - len(usable))
    group = getattr(system, "source_width", lambda _: None)
    rows = in_batches(system.best_rows, [*usable.values()], max_tokens, workers, progress, group)
    found = dict(zip(usable, rows, strict=True))
    return [found.get(i, [EOS]) for i in range(len(sources))]
