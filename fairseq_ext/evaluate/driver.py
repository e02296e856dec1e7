"""The table of `evaluate-lm`, for any kind of data: generate, measure, and let a judge score."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.estimates import Figures, bootstrap_mean
from fairseq_ext.evaluate.table import Answer, Model, Row, Settings, Table, Texts, Words
from fairseq_ext.generate.generation import CACHE_POSITIONS, generate_all
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GenerationConfig
from fairseq_ext.generate.scoring import Scores, score_texts
from fairseq_ext.models.protocol import Autoregressive, Prompt

Judge = Callable[[Texts], Figures]
"""From a row's texts to their `judge-ppl`."""
Searches = dict[str, GenerationConfig]
"""By their names."""


class LoadedModel(NamedTuple):
    """A model, with the data in its own tokens."""

    model: Autoregressive
    prompts: list[Prompt]
    ends: tuple[int, ...]
    """The tokens that end a text."""
    measure_next_token: Callable[[], Figures]
    """Finds how well it predicts the true text."""
    judge: Judge
    convert_tokens: Callable[[list[int]], list[int]] = list
    """From its tokens to those that the table counts."""
    own_text: Callable[[list[int]], str] | None = None
    """Writes its tokens as text, if they may be others than the table counts."""
    measure_searches: Callable[[Searches], dict[str, Figures]] | None = None
    """Finds any further figures of each search, beside those of its answers."""


class Data(ABC):
    """What models are measured on: running text, prompts or a translation folder."""

    words: Words
    shown: list[str]
    """Each prefix, prompt or source, as text."""
    max_tokens = CACHE_POSITIONS

    def __init__(self, settings: Settings, placement: Placement, default_length: int) -> None:
        """`default_length` is the most tokens of a text, without a --continuation-length."""
        self.settings = settings
        self.placement = placement
        self.length = settings.continuation_length or default_length

    @abstractmethod
    def text(self, tokens: list[int]) -> str:
        """Write the tokens that the table counts as text."""

    @abstractmethod
    def load_model(self, path: str) -> LoadedModel: ...

    def load_judge(self, path: str) -> Judge:
        return self.load_model(path).judge

    @abstractmethod
    def read_answers(self, file: Path) -> list[Answer]:
        """Read text that was made elsewhere, one answer for each of `shown`."""

    @abstractmethod
    def measure_row(
        self, model: str, search: str | None, answers: list[Answer], next_token: Figures
    ) -> Row:
        """Measure one model's answers, and make their row of the table."""

    @abstractmethod
    def human_row(self) -> Row | None:
        """Measure the data's own answers, if it has any."""

    @abstractmethod
    def describe_settings(self) -> dict[str, object]:
        """Name the settings that change the figures, for the table's signature."""


def evaluate(data: Data, models: list[Model], files: list[Path]) -> Table:
    """Make a table with a row for each search of each model, and for each file of answers.

    Besides the judge, one model is in memory at a time.
    """
    # The files and the judge come first, so that a mistake in them wastes no decoding.
    file_rows = [data.measure_row(str(file), None, data.read_answers(file), {}) for file in files]
    judge = data.load_judge(data.settings.judge) if data.settings.judge else None
    rows = []
    for model in models:
        rows += _model_rows(data, model)
        gc.collect()  # A model's modules may refer to each other, and would stay on the card.
    rows += file_rows

    human = data.human_row()
    if judge:
        judged = [human, *rows] if human else rows
        for row in judged:
            row.text |= judge(row.continuations)
    return Table(_signature(data), data.words, data.shown, data.text, human, rows)


def _signature(data: Data) -> str:
    settings = data.describe_settings()
    settings["precision"] = str(data.placement.dtype).removeprefix("torch.")
    settings["version"] = version("fairseq-ext")
    return "|".join(f"{name.replace('_', '-')}:{value}" for name, value in settings.items())


def _model_rows(data: Data, model: Model) -> list[Row]:
    loaded = data.load_model(model.path)
    next_token = loaded.measure_next_token()
    text_of = loaded.own_text or data.text
    searches = {
        name: search.for_vocabulary(loaded.model.vocabulary_size, text_of)
        for name, search in model.searches.items()
    }
    further = loaded.measure_searches(searches) if loaded.measure_searches else {}
    rows = []
    for name, search in searches.items():
        answers = _generate_answers(data, loaded, search, name)
        row = data.measure_row(model.path, name, answers, next_token)
        row.text |= further.get(name, {})
        rows.append(row)
    return rows


def _generate_answers(
    data: Data, loaded: LoadedModel, search: GenerationConfig, label: str
) -> list[Answer]:
    """Answer every prompt. Each search samples with the same random numbers."""
    prompts = loaded.prompts
    stops = Stops(data.length, loaded.ends)
    generator = torch.Generator().manual_seed(data.settings.seed)
    uniforms = torch.rand(len(prompts), stops.length, generator=generator)
    max_tokens = data.settings.max_tokens or data.max_tokens
    with tqdm(desc=label, total=len(prompts)) as bar:
        texts = generate_all(loaded.model, prompts, search, stops, max_tokens, uniforms, bar.update)

    answers = []
    for text in texts:
        answer = Answer.decoded(text.tokens.tolist(), stops.ends)
        answers.append(Answer(loaded.convert_tokens(answer.tokens), answer.ended))
    return answers


def score_with_progress(
    model: Autoregressive, prompts: Sequence[Prompt], texts: Texts, model_name: str, label: str
) -> list[Scores]:
    """Score each text after its prompt, under a progress bar with this `label`."""
    with tqdm(desc=label, total=len(texts), disable=not any(texts)) as bar:
        return score_texts(model, prompts, texts, model_name, bar.update)


def perplexity_figures(scores: list[Scores], column: str) -> Figures:
    """Give the perplexity of scored texts as one column, or nothing if they are all empty."""
    sums = [float(text.losses.sum()) for text in scores]
    counts = [len(text.losses) for text in scores]
    if not any(counts):
        return {}
    return {column: bootstrap_mean(sums, counts, np.exp)}
