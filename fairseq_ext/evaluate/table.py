"""What `evaluate-lm` finds, whatever the kind of model, and the figures of any text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from fairseq_ext.estimates import Estimate, Figures, distinct, mean, paired_p
from fairseq_ext.files.naming import short_names
from fairseq_ext.generate.rules import GenerationConfig
from fairseq_ext.ops import seq_rep
from fairseq_ext.ops.divergence import frequency_divergence
from fairseq_ext.ops.repetition import ORDERS
from fairseq_ext.repeats.loops import loop_start

HUMAN = "human"

Texts = list[list[int]]


class Answer(NamedTuple):
    tokens: list[int]
    """Without the token that ends it."""
    ended: bool

    @classmethod
    def decoded(cls, tokens: list[int], ends: tuple[int, ...]) -> "Answer":
        return cls(tokens[:-1], True) if tokens[-1] in ends else cls(tokens, False)

    def within(self, length: int | None) -> "Answer":
        """As it would be if `length` tokens had been allowed, its end token among them."""
        if length is None:
            return self
        return Answer(self.tokens[:length], self.ended and len(self.tokens) < length)


class Model(NamedTuple):
    """A checkpoint or Hugging Face model, and how it is to decode."""

    path: str
    searches: dict[str, GenerationConfig]


@dataclass
class Settings:
    """None stands for a default that depends on the kind of data."""

    split: str
    tokens_per_sample: int | None
    sample_break_mode: str
    blocks: int | None
    prefix_length: int
    continuation_length: int | None
    prefixes: int | None
    judge: str | None
    seed: int
    max_tokens: int | None
    frames: int


@dataclass
class Row:
    model: str
    search: str | None
    """None for the human text, and for text that was made elsewhere."""
    continuations: Texts
    next_token: Figures
    text: Figures
    name: str = ""
    """The model's path, without the folders that all the rows' files share."""
    p_values: dict[str, float] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name}, {self.search}" if self.search else self.name


class Words(NamedTuple):
    """What a table calls the text that is given, and the texts that are written."""

    given: str
    written: str


@dataclass
class Table:
    signature: str
    words: Words
    prefixes: list[str]
    text: Callable[[list[int]], str]
    """From a row's tokens to text."""
    human: Row | None
    systems: list[Row]
    baseline: Row | None = None
    """The row that the others were tested against."""

    def __post_init__(self) -> None:
        local = [row.model for row in self.systems if Path(row.model).exists()]
        names = dict(zip(local, short_names(local), strict=True))
        for row in self.rows:
            row.name = names.get(row.model, row.model)

    @property
    def rows(self) -> list[Row]:
        return [self.human, *self.systems] if self.human else self.systems

    def test_against(self, baseline: Row) -> None:
        self.baseline = baseline
        theirs = baseline.next_token | baseline.text
        for row in (row for row in self.rows if row is not baseline):
            ours = row.next_token | row.text
            found = {name: paired_p(ours[name], theirs[name]) for name in ours if name in theirs}
            row.p_values = {name: p for name, p in found.items() if p is not None}


def share(values: Sequence[float | None]) -> Estimate:
    """The mean of those that are not None. The others keep their places, for the paired test."""
    return mean([value or 0 for value in values], [value is not None for value in values])


def loop_figures(texts: Sequence[str | None]) -> Figures:
    return {"loop": share([None if t is None else loop_start(t) is not None for t in texts])}


def repetition_figures(
    texts: Texts | list[list[str]], unit: str = "", orders: Sequence[int] = ORDERS
) -> Figures:
    shares = {n: [seq_rep([text], n) for text in texts] for n in orders}
    found = {n: each for n, each in shares.items() if any(one is not None for one in each)}
    figures = {f"{unit}seq-rep-{n}": share(each) for n, each in found.items()}
    return figures | {f"{unit}uniq-seq": distinct(texts)}


def frequency_figures(texts: Texts, human: Texts) -> Figures:
    ours, theirs = (torch.tensor([t for text in side for t in text]) for side in (texts, human))
    if not (len(ours) and len(theirs)):
        return {}
    size = int(max(ours.max(), theirs.max())) + 1
    counts = (tokens.bincount(minlength=size) for tokens in (ours, theirs))
    return {"freq-jsd": Estimate(frequency_divergence(*counts))}
