"""What `evaluate-lm` finds, whatever the kind of model, and the figures of any text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from fairseq_ext.estimates import Estimate, Figures, bootstrap_mean, count_distinct, paired_p
from fairseq_ext.evaluate.structured_text import EXAMPLES_PER_KIND
from fairseq_ext.files.display import short_names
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
        """Make an answer of a search's output, which has ended if its last token is in `ends`."""
        if tokens[-1] in ends:
            return cls(tokens[:-1], ended=True)
        return cls(tokens, ended=False)

    def within(self, length: int | None) -> "Answer":
        """Cut the answer as if `length` tokens had been allowed, its end token among them."""
        if length is None:
            return self
        has_room_to_end = len(self.tokens) < length
        return Answer(self.tokens[:length], ended=self.ended and has_room_to_end)


class Model(NamedTuple):
    """A checkpoint or Hugging Face model, and how it is to decode."""

    path: str
    searches: dict[str, GenerationConfig]


@dataclass(kw_only=True)
class Settings:
    """What to measure on, and how. None stands for a default that depends on the kind of data."""

    split: str = "test"
    tokens_per_sample: int | None = None
    sample_break_mode: str = "none"
    blocks: int | None = None
    prefix_length: int = 50
    continuation_length: int | None = None
    prefixes: int | None = None
    judge: str | None = None
    seed: int = 1
    max_tokens: int | None = None
    frames: int = EXAMPLES_PER_KIND
    """How many right answers of each kind of structured text a chat model is checked on."""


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
        local_paths = [row.model for row in self.systems if Path(row.model).exists()]
        names = dict(zip(local_paths, short_names(local_paths), strict=True))
        for row in self.rows:
            row.name = names.get(row.model, row.model)

    @property
    def rows(self) -> list[Row]:
        return [self.human, *self.systems] if self.human else self.systems

    def test_against(self, baseline: Row) -> None:
        """Give each other row the p-values of its differences from `baseline`."""
        self.baseline = baseline
        for row in self.rows:
            if row is not baseline:
                row.p_values = _paired_p_values(row, baseline)


def _paired_p_values(row: Row, baseline: Row) -> dict[str, float]:
    """Test each figure that both rows have as a mean over the same segments."""
    own_figures = row.next_token | row.text
    baseline_figures = baseline.next_token | baseline.text
    p_values = {}
    for name, estimate in own_figures.items():
        if name not in baseline_figures:
            continue
        p_value = paired_p(estimate, baseline_figures[name])
        if p_value is not None:
            p_values[name] = p_value
    return p_values


def mean_of_known(values: Sequence[float | None]) -> Estimate:
    """Average the values that are not None. The others keep their places, for the paired test."""
    sums = [0 if value is None else value for value in values]
    counts = [0 if value is None else 1 for value in values]
    return bootstrap_mean(sums, counts)


def loop_figures(texts: Sequence[str | None]) -> Figures:
    """Measure the share of the texts that loop. None stands for a text that does not count."""
    loops: list[bool | None] = []
    for text in texts:
        if text is None:
            loops.append(None)
        else:
            loops.append(loop_start(text) is not None)
    return {"loop": mean_of_known(loops)}


def repetition_figures(
    texts: Texts | list[list[str]], unit: str = "", orders: Sequence[int] = ORDERS
) -> Figures:
    """Measure repeated n-grams and distinct tokens. The figures' names begin with `unit`."""
    figures = {}
    for order in orders:
        shares = [seq_rep([text], order) for text in texts]
        if any(one is not None for one in shares):  # A text may be too short to have an n-gram.
            figures[f"{unit}seq-rep-{order}"] = mean_of_known(shares)
    figures[f"{unit}uniq-seq"] = count_distinct(texts)
    return figures


def frequency_figures(texts: Texts, human: Texts) -> Figures:
    """Measure how far the texts' token frequencies lie from the human text's, if both have any."""
    own_tokens = torch.tensor(list(chain.from_iterable(texts)))
    human_tokens = torch.tensor(list(chain.from_iterable(human)))
    if len(own_tokens) == 0 or len(human_tokens) == 0:
        return {}
    vocabulary_size = int(max(own_tokens.max(), human_tokens.max())) + 1
    own_counts = own_tokens.bincount(minlength=vocabulary_size)
    human_counts = human_tokens.bincount(minlength=vocabulary_size)
    return {"freq-jsd": Estimate(frequency_divergence(own_counts, human_counts))}
