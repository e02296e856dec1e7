"""One translation of a sentence, as a search finds it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fairseq_ext.runtime.batching import Output


class Hypothesis(NamedTuple):
    sentence: int
    """Its row in the batch."""
    tokens: np.ndarray
    """[target], ending in end-of-sentence."""
    copies: np.ndarray
    """[source], of each source token in the decoder's input, and 0 for padding."""
    places: np.ndarray
    """[target], each token's position among the decoder's outputs."""
    scores: np.ndarray
    """[target] log-probabilities: the teacher's if it ranks or verifies, and else the student's."""
    cut_short: bool
    """Whether it has filled the longest output, and so may lack the end of the source."""
    teacher_passes: int = 0
    """How many it took to verify it."""

    @property
    def copied(self) -> np.ndarray:
        """[target], the source position that each token was copied from."""
        return np.arange(len(self.copies)).repeat(self.copies)[self.places]

    def output(self) -> Output:
        return Output(self.tokens.tolist(), self.cut_short)


def distinct(found: list[Hypothesis]) -> list[Hypothesis]:
    """The first hypothesis of each sentence for each output."""
    return [found[i] for i in first_of_each((one.sentence, one.tokens) for one in found)]


def first_of_each(candidates: Iterable[tuple[int, np.ndarray]]) -> list[int]:
    """The indices of the rows that are new within their sentence."""
    first: dict[tuple[int, bytes], int] = {}
    for index, (sentence, row) in enumerate(candidates):
        first.setdefault((sentence, row.tobytes()), index)
    return list(first.values())
