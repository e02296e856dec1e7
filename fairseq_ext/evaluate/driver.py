"""The table of `evaluate-lm`, for any kind of data: generate, measure, and let a judge score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.estimates import Figures, mean
from fairseq_ext.evaluate.table import Answer, Model, Row, Settings, Table, Texts, Words
from fairseq_ext.generate.generation import CACHE_POSITIONS, generate_all
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GenerationConfig
from fairseq_ext.generate.scoring import Scores, score
from fairseq_ext.models.protocol import Autoregressive, Prompt

Judge = Callable[[Texts], Figures]
"""From a row's texts to their `judge-ppl`."""


class Subject(NamedTuple):
    """A model, with the data in its own tokens."""

    model: Autoregressive
    prompts: list[Prompt]
    ends: tuple[int, ...]
    next_token: Callable[[], Figures]
    """How it predicts the true text."""
    judge: Judge
    convert: Callable[[list[int]], list[int]] = list
    """From its tokens to those that the table counts."""


class Data(ABC):
    """Running text, prompts or a translation folder."""

    words: Words
    shown: list[str]
    """Each prefix, prompt or source, as text."""
    max_tokens = CACHE_POSITIONS

    def __init__(self, settings: Settings, placement: Placement, length: int) -> None:
        """`length` is the default for the most tokens of a text."""
        self.settings = settings
        self.placement = placement
        self.length = settings.continuation_length or length

    @abstractmethod
    def text(self, tokens: list[int]) -> str: ...

    @abstractmethod
    def load(self, path: str) -> Subject: ...

    def load_judge(self, name: str) -> Judge:
        return self.load(name).judge

    @abstractmethod
    def read(self, file: Path) -> list[Answer]:
        """Text that was made elsewhere."""

    @abstractmethod
    def row(
        self, model: str, search: str | None, answers: list[Answer], next_token: Figures
    ) -> Row: ...

    @abstractmethod
    def human_row(self) -> Row | None: ...

    @abstractmethod
    def describe(self) -> dict[str, object]:
        """The settings that change the figures."""


def evaluate(data: Data, models: list[Model], files: list[Path]) -> Table:
    """Besides the judge, one model is in memory at a time."""
    compared = [data.row(str(file), None, data.read(file), {}) for file in files]
    judge = data.load_judge(data.settings.judge) if data.settings.judge else None
    rows = [row for model in models for row in _rows(data, model)] + compared
    human = data.human_row()
    for row in filter(None, [human, *rows]):
        row.text |= judge(row.continuations) if judge else {}
    precision = str(data.placement.dtype).removeprefix("torch.")
    parts = data.describe() | {"precision": precision, "version": version("fairseq-ext")}
    signature = "|".join(f"{key.replace('_', '-')}:{value}" for key, value in parts.items())
    return Table(signature, data.words, data.shown, data.text, human, rows)


def _rows(data: Data, model: Model) -> list[Row]:
    subject = data.load(model.path)
    figures = subject.next_token()
    return [
        data.row(model.path, name, _answers(data, subject, search, name), figures)
        for name, search in model.searches.items()
    ]


def _answers(data: Data, subject: Subject, search: GenerationConfig, label: str) -> list[Answer]:
    prompts = subject.prompts
    stops = Stops(data.length, subject.ends)
    generator = torch.Generator().manual_seed(data.settings.seed)
    uniforms = torch.rand(len(prompts), stops.length, generator=generator)
    size = data.settings.max_tokens or data.max_tokens
    with tqdm(desc=label, total=len(prompts)) as bar:
        found = generate_all(subject.model, prompts, search, stops, size, uniforms, bar.update)
    answers = (Answer.decoded(one.tokens.tolist(), stops.ends) for one in found)
    return [Answer(subject.convert(tokens), ended) for tokens, ended in answers]


def scored(
    model: Autoregressive, prompts: Sequence[Prompt], texts: Texts, name: str, column: str
) -> list[Scores]:
    with tqdm(desc=column, total=len(texts), disable=not any(texts)) as bar:
        return score(model, prompts, texts, name, bar.update)


def perplexity(found: list[Scores], column: str) -> Figures:
    """Unless all the texts are empty."""
    sums = [float(one.losses.sum()) for one in found]
    counts = [len(one.losses) for one in found]
    return {column: mean(sums, counts, np.exp)} if any(counts) else {}
