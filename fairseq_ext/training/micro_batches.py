"""Cutting a batch into micro-batches whose losses add up to its own."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

Sample = dict[str, Any]


class Share(NamedTuple):
    """Which part of a batch a micro-batch is. It stands under the key `share`."""

    ids: list[int]
    """The ids of the whole batch's rows."""
    number: int
    total: int

    @classmethod
    def of(cls, sample: Sample) -> "Share":
        """Return a micro-batch's share, or for a whole batch the share that is all of it."""
        if "share" in sample:
            return cls(**sample["share"])
        return cls(sample["id"].tolist(), number=0, total=1)

    def divide(self, number: int, total: int) -> "Share":
        """Return one of `total` parts of this share, as a share of the whole batch.

        A share takes `items[number::total]` of what is dealt out for the batch, so the parts
        together take just this share's items.
        """
        return Share(self.ids, self.number + number * self.total, total * self.total)


def _count_rows(sample: Sample) -> int:
    """Count the rows that a batch can be cut into: 1 if it has fields of another layout."""
    if not isinstance(sample.get("target"), Tensor) or "id" not in sample or "alignments" in sample:
        return 1
    rows = len(sample["target"])
    values = [*sample.values(), *sample["net_input"].values()]
    if any(_has_rows(value) and len(value) != rows for value in values):
        return 1
    return rows


def split_batch(sample: Sample, parts: int, pad: int) -> list[Sample]:
    """Cut a batch into so many micro-batches of like size, or into single rows if it has fewer."""
    rows = _count_rows(sample)
    total = min(parts, rows)
    if total == 1:
        return [sample]
    whole = Share.of(sample)
    bounds = [rows * number // total for number in range(total + 1)]
    micro_batches = []
    for number, (start, end) in enumerate(pairwise(bounds)):
        micro_batch = _take_rows(sample, slice(start, end), pad)
        # fairseq rebuilds a sample's containers as it moves them, and knows no named tuples.
        micro_batch["share"] = whole.divide(number, total)._asdict()
        micro_batches.append(micro_batch)
    return micro_batches


def _take_rows(sample: Sample, rows: slice, pad: int) -> Sample:
    """Return a batch of some of the rows. `pad` is the padding of the [batch, time] targets."""
    part = _sliced(sample, rows)
    part["net_input"] = _sliced(sample["net_input"], rows)
    part["nsentences"] = len(part["target"])
    part["ntokens"] = int((part["target"] != pad).sum())
    return part


def _sliced(fields: Sample, rows: slice) -> Sample:
    """Cut the fields that have a value for each row, and keep the others whole."""
    return {key: value[rows] if _has_rows(value) else value for key, value in fields.items()}


def _has_rows(value: object) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list)
