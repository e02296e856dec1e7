"""Translating a list of sentences in batches of like length, with the results in input order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from fairseq_ext.memory import in_halves
from fairseq_ext.tokenization.special_ids import EOS, PAD

Row = Sequence[int] | np.ndarray
"""Token ids, ending in end-of-sentence."""
Progress = Callable[[int], object]
"""Is told how many more sentences are done."""
_Result = TypeVar("_Result")

# A teacher may write `GROWTH` tokens for each token of its source, and `ROOM` more.
GROWTH = 1.2
ROOM = 200

CUT_SHORT = "the output has reached the model's limit, and may lack the end of the source"

_WIDTH_STEP = 4  # Where only rows of one shape share a call, lengths are rounded up to a multiple.


def no_progress(_count: int) -> None:
    pass


class Output(NamedTuple):
    tokens: list[int]
    """With end-of-sentence."""
    cut_short: bool = False
    """Whether it has filled all the room that its model has."""


class System(ABC):
    """A way to translate: a model with its search."""

    source_limit: int
    """The most tokens of a source, end-of-sentence included."""
    workers = 1
    """The batches that it can take at once."""
    engine = ""
    """What runs it, if that is another library than a reader would expect."""

    @abstractmethod
    def translate(self, sources: Sequence[Row]) -> list[Output]:
        """Return the best translation of each source of one batch."""

    def translate_in_batches(
        self, sources: Sequence[Row], max_tokens: int, workers: int, progress: Progress
    ) -> list[Output]:
        """Return the best translation of each of any number of sources."""
        return in_batches(self.translate, sources, max_tokens, workers, progress)


def translate_rows(
    system: System,
    sources: Sequence[Row],
    max_tokens: int,
    progress: Progress = no_progress,
    workers: int = 1,
) -> list[Output]:
    """Return the best translation of each source.

    A source that is empty, or too long for the model, gets an empty translation.
    """
    usable = {i: row for i, row in enumerate(sources) if 1 < len(row) <= system.source_limit}
    progress(len(sources) - len(usable))
    outputs = system.translate_in_batches(list(usable.values()), max_tokens, workers, progress)
    translated = dict(zip(usable, outputs, strict=True))
    return [translated[i] if i in translated else Output([EOS]) for i in range(len(sources))]


def in_batches(
    translate: Callable[[list[Row]], list[_Result]],
    sources: Sequence[Row],
    max_tokens: int | None,
    workers: int = 1,
    progress: Progress = no_progress,
    group_of: Callable[[int], Hashable] | None = None,
) -> list[_Result]:
    """Call `translate` on batches of the sources, and return the result for each source.

    Args:
        max_tokens: the most tokens of a padded batch. With None, each group is one batch.
        workers: the batches that are translated at a time.
        group_of: gives the group of a source's length. Only sources of one group share a batch.
    """
    batches = _plan_batches(sources, max_tokens, group_of)
    results: dict[int, _Result] = {}

    def translate_batch(batch: list[int]) -> int:
        found = in_halves(translate, [sources[i] for i in batch])
        results.update(zip(batch, found, strict=True))
        return len(batch)

    if workers > 1 and len(batches) > 1:
        with ThreadPoolExecutor(workers) as pool:
            for count in pool.map(translate_batch, batches):
                progress(count)
    else:
        for batch in batches:
            progress(translate_batch(batch))
    return [results[i] for i in range(len(sources))]


def _plan_batches(
    sources: Sequence[Row], max_tokens: int | None, group_of: Callable[[int], Hashable] | None
) -> list[list[int]]:
    """Return the indices of the sources of each batch."""
    groups: dict[Hashable, list[int]] = {}
    for i, source in enumerate(sources):
        group = None if group_of is None else group_of(len(source))
        groups.setdefault(group, []).append(i)
    if max_tokens is None:
        return list(groups.values())

    batches = []
    for members in groups.values():
        lengths = [len(sources[i]) for i in members]
        for rows, _ in by_length(lengths, max_tokens):
            batches.append([members[row] for row in rows.tolist()])
    return batches


class Batch(NamedTuple):
    rows: np.ndarray
    """[batch] indices"""
    width: int
    """The length that the rows are padded to."""


def by_length(
    lengths: Sequence[int] | np.ndarray, budget: int, most_padding: int | None = None
) -> Iterator[Batch]:
    """Yield batches of rows of like length, the longest first.

    Padded, a batch has at most `budget` tokens, unless it is one row. At most `most_padding` of
    them are padding.
    """
    sizes = np.asarray(lengths, np.int64)
    order = np.argsort(-sizes, kind="stable")
    start = 0
    while start < len(order):
        width = int(sizes[order[start]])
        rows = order[start : start + rows_within(budget, width)]
        if most_padding is not None:
            padding_so_far = (width - sizes[rows]).cumsum()
            rows = rows[padding_so_far <= most_padding]
        yield Batch(rows, width)
        start += len(rows)


def by_total(lengths: Sequence[int], budget: int) -> Iterator[slice]:
    """Yield runs of rows in their order, each of at most `budget` tokens unless it is one row."""
    start = 0
    total = 0
    for row, length in enumerate(lengths):
        if row > start and total + length > budget:
            yield slice(start, row)
            start = row
            total = 0
        total += length
    if lengths:
        yield slice(start, len(lengths))


def rows_within(budget: int, width: int) -> int:
    """Return how many rows of this width fit into `budget` tokens, but at least one."""
    return max(budget // max(width, 1), 1)


def padded(rows: Sequence[Row], width: int | None = None) -> np.ndarray:
    """Return the rows as [rows, `width` or longest] tokens, padded on the right."""
    if not width:
        width = max(map(len, rows))
    tokens = np.full((len(rows), width), PAD, np.int64)
    for padded_row, row in zip(tokens, rows, strict=True):
        padded_row[: len(row)] = row
    return tokens


def rounded_up(length: int, step: int = _WIDTH_STEP) -> int:
    """Return the least multiple of `step` that is at least `length`."""
    return (length + step - 1) // step * step


def longest_output(source_length: int, target_limit: int) -> int:
    """Return the most tokens that a teacher may write, end-of-sentence aside.

    fairseq would stop at 200.
    """
    return min(int(GROWTH * source_length + ROOM), target_limit - 1)
