"""The table of Welleck et al. (2019), with two figures that do not favour their method."""

import os
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.data.storage import digest_rows
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Estimate, Figures, mean, spread
from fairseq_ext.ops.divergence import frequency_divergence
from fairseq_ext.ops.repetition import ORDERS, seq_reps, uniq_seq
from fairseq_ext.unlikelihood.evaluation.judge import Judge
from fairseq_ext.unlikelihood.evaluation.language_model import LanguageModel
from fairseq_ext.unlikelihood.evaluation.next_token import (
    Block,
    cut_blocks,
    human_figures,
    model_figures,
)
from fairseq_ext.unlikelihood.search import Search

HUMAN = "human"


@dataclass
class Settings:
    """All that the figures depend on, but for the models and the searches."""

    split: str
    tokens_per_sample: int | None
    sample_break_mode: str
    blocks: int | None
    prefix_length: int
    continuation_length: int
    prefixes: int | None
    judge: str | None
    seed: int


@dataclass
class Row:
    model: str
    name: str
    """The model's path, without the folders that all the models share."""
    search: str | None
    continuations: Tensor
    """[prefixes, continuation length]"""
    next_token: Figures
    text: Figures


@dataclass
class Table:
    signature: str
    prefixes: Tensor
    """[prefixes, prefix length]"""
    rows: list[Row] = field(default_factory=list)
    """The human row comes first."""


class Evaluation:
    def __init__(
        self, folder: TextFolder, settings: Settings, placement: Placement, max_tokens: int
    ) -> None:
        self._folder, self._settings = folder, settings
        self._placement, self._max_tokens = placement, max_tokens
        stream, given = folder.stream(settings.split), settings.prefix_length
        length = given + settings.continuation_length
        if len(stream) < length:
            raise InputError(
                f"the {settings.split} split has {len(stream)} tokens, fewer than a prefix and its "
                "continuation; lower --prefix-length or --continuation-length"
            )
        texts = stream.unfold(0, length, given)
        texts = texts[spread(len(texts), settings.prefixes)]
        self._prefixes, self._human = texts[:, :given], texts[:, given:]
        self._judge = Judge(settings.judge, folder, placement) if settings.judge else None

    def table(self, paths: list[Path], searches: dict[str, Search]) -> Table:
        """One model is in memory at a time. The first one's block size is the default for all."""
        folder, settings = self._folder, self._settings
        rows: list[Row] = []
        blocks: list[Block] = []
        shared = os.path.commonpath([os.path.abspath(path.parent) for path in paths])
        for path in paths:
            model = LanguageModel(path, folder.dictionary, self._placement)
            size = settings.tokens_per_sample = settings.tokens_per_sample or model.block_size
            blocks = blocks or cut_blocks(
                folder.rows(settings.split),
                folder.dictionary,
                size,
                settings.sample_break_mode,
                settings.blocks,
            )
            figures = model_figures(model, blocks, self._max_tokens)
            for name, search in searches.items():
                tokens = self._continue(model, search, name)
                short, text = os.path.relpath(path, shared), self._text_figures(tokens)
                rows.append(Row(str(path), short, name, tokens, figures, text))
            del model
        human = Row(
            HUMAN, HUMAN, None, self._human, human_figures(blocks), self._text_figures(self._human)
        )
        return Table(self._signature(len(blocks)), self._prefixes, [human, *rows])

    def _continue(self, model: LanguageModel, search: Search, label: str) -> Tensor:
        # All draws are made beforehand, so that they do not depend on the batches.
        generator = torch.Generator().manual_seed(self._settings.seed)
        uniforms = torch.rand(self._human.shape, generator=generator)
        length = self._prefixes.size(1) + self._human.size(1)
        size = max(self._max_tokens // (length * search.beam), 1)
        batches = list(zip(self._prefixes.split(size), uniforms.split(size), strict=True))
        return torch.cat([model.continue_text(p, search, u) for p, u in tqdm(batches, label)])

    def _text_figures(self, tokens: Tensor) -> Figures:
        figures = _repetition(tokens.tolist(), "")
        if self._folder.has_subwords:
            figures |= _repetition([self._folder.text(t).split() for t in tokens.tolist()], "word-")
        if self._judge and (judged := self._judge(self._prefixes, tokens)):
            figures["judge-ppl"] = judged
        size = len(self._folder.dictionary)
        counts = (text.flatten().bincount(minlength=size) for text in (tokens, self._human))
        return figures | {"freq-jsd": Estimate(frequency_divergence(*counts))}

    def _signature(self, blocks: int) -> str:
        parts = asdict(self._settings) | {
            "blocks": blocks,
            "prefixes": len(self._prefixes),
            "data": digest_rows(self._folder.path / self._settings.split)[:8],
            "precision": str(self._placement.dtype).removeprefix("torch."),
            "version": version("fairseq-ext"),
        }
        return "|".join(f"{key.replace('_', '-')}:{value}" for key, value in parts.items())


def _repetition(texts: list[list[Any]], unit: str) -> Figures:
    shares = {n: seq_reps(texts, n) for n in ORDERS}
    figures = {f"{unit}seq-rep-{n}": mean(s, [1] * len(s)) for n, s in shares.items() if s}
    return figures | {f"{unit}uniq-seq": Estimate(uniq_seq(texts))}
