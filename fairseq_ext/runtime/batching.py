"""Translating a list of sentences in batches of like length, with the results in input order."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from fairseq_ext.runtime.engine import EOS, PAD

Row = Sequence[int] | np.ndarray
"""Token ids, ending in end-of-sentence."""


class CutShort(list[int]):
    """A translation that has filled all the room that its model has."""

    MEANING = "the output has reached the model's limit, and may lack the end of the source"


class System(Protocol):
    """A way to translate."""

    source_limit: int

    def best_rows(self, sources: Sequence[Row]) -> list[list[int]]:
        """The best translation of each source of one batch. Some may be `CutShort`."""


def padded(rows: Sequence[Row]) -> np.ndarray:
    """[rows, longest], padded on the right."""
    tokens = np.full((len(rows), max(map(len, rows))), PAD, np.int64)
    for place, row in zip(tokens, rows, strict=True):
        place[: len(row)] = row
    return tokens


def pieces(lengths: np.ndarray, budget: int) -> Iterator[tuple[np.ndarray, int]]:
    """Groups of rows of like length that fit the budget, each with its longest length."""
    order, start = np.argsort(-lengths, kind="stable"), 0
    while start < len(order):
        width = int(lengths[order[start]])
        count = max(budget // width, 1)
        yield order[start : start + count], width
        start += count


def translate_rows(
    system: System,
    sources: Sequence[Row],
    max_tokens: int,
    progress: Callable[[int], object] = lambda _: None,
    workers: int = 1,
) -> list[list[int]]:
    """The best translation of each source, with its end-of-sentence.

    A source that is empty, or too long for the model, gets an empty translation. `workers` batches
    are decoded at a time.
    """
    usable = (i for i, source in enumerate(sources) if 1 < len(source) <= system.source_limit)
    batches: list[list[int]] = []
    for i in sorted(usable, key=lambda i: len(sources[i])):
        if not batches or (len(batches[-1]) + 1) * len(sources[i]) > max_tokens:
            batches.append([])
        batches[-1].append(i)
    progress(len(sources) - sum(map(len, batches)))
    outputs = [[EOS]] * len(sources)

    def translate(batch: list[int]) -> int:
        for i, row in zip(batch, system.best_rows([sources[i] for i in batch]), strict=True):
            outputs[i] = row
        return len(batch)

    with ThreadPoolExecutor(workers) as pool:
        for count in (pool.map if min(workers, len(batches)) > 1 else map)(translate, batches):
            progress(count)
    return outputs
