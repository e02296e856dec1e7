"""The table of Welleck et al. (2019), with two figures that do not favour their method."""

from dataclasses import asdict
from pathlib import Path

import torch
from tqdm import tqdm

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.data.storage import digest_rows
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Figures, spread
from fairseq_ext.hf.conversion import encode_text
from fairseq_ext.unlikelihood.evaluation.answers import draws
from fairseq_ext.unlikelihood.evaluation.compared import read_compared
from fairseq_ext.unlikelihood.evaluation.judge import Judge
from fairseq_ext.unlikelihood.evaluation.language_model import LanguageModel
from fairseq_ext.unlikelihood.evaluation.next_token import (
    Block,
    cut_blocks,
    human_figures,
    model_figures,
)
from fairseq_ext.unlikelihood.evaluation.table import (
    HUMAN,
    Model,
    Row,
    Settings,
    Table,
    Texts,
    Words,
    frequency_figures,
    loop_figures,
    repetition_figures,
    signature,
)
from fairseq_ext.unlikelihood.search import GenerationConfig

CONTINUATION_LENGTH, MAX_TOKENS = 100, 8192


class TextEvaluation:
    def __init__(self, folder: TextFolder, settings: Settings, placement: Placement) -> None:
        self._folder, self._settings = folder, settings
        self._placement, self._max_tokens = placement, settings.max_tokens or MAX_TOKENS
        settings.continuation_length = settings.continuation_length or CONTINUATION_LENGTH
        stream, given = folder.stream(settings.split), settings.prefix_length
        length = given + settings.continuation_length
        if len(stream) < length:
            raise InputError(
                f"the {settings.split} split has {len(stream)} tokens, fewer than a prefix and its "
                "continuation; lower --prefix-length or --continuation-length"
            )
        texts = stream.unfold(0, length, given)
        self._total, self._chosen = len(texts), spread(len(texts), settings.prefixes)
        self._prefixes, self._human = texts[self._chosen].tensor_split([given], dim=1)
        self._judge = Judge(settings.judge, folder, placement) if settings.judge else None

    def table(self, models: list[Model], files: list[Path]) -> Table:
        """One model is in memory at a time. The first one's block size is the default for all."""
        folder, settings = self._folder, self._settings
        compared = [self._row(str(file), None, self._read(file), {}) for file in files]
        rows: list[Row] = []
        blocks: list[Block] = []
        for path, searches in models:
            model = LanguageModel(path, folder, self._placement)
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
                rows.append(self._row(path, name, self._continue(model, search, name), figures))
            del model
        human = self._row(
            HUMAN, None, self._human.tolist(), human_figures(blocks) if blocks else {}
        )
        prefixes = list(map(folder.text, self._prefixes.tolist()))
        words = Words("Prefix", "Continuations")
        return Table(
            self._signature(len(blocks)), words, prefixes, folder.text, human, rows + compared
        )

    def _read(self, file: Path) -> Texts:
        texts = [one.text for one in read_compared(file, self._total, self._chosen)]
        return [tokens[: self._human.size(1)] for tokens in encode_text(self._folder, texts)]

    def _continue(self, model: LanguageModel, search: GenerationConfig, label: str) -> Texts:
        uniforms = draws(len(self._human), self._human.size(1), self._settings.seed)
        length = self._prefixes.size(1) + self._human.size(1)
        size = max(self._max_tokens // (length * search.beam), 1)
        batches = list(zip(self._prefixes.split(size), uniforms.split(size), strict=True))
        found = [model.continue_text(p, search, u) for p, u in tqdm(batches, label)]
        return torch.cat(found).tolist()

    def _row(self, model: str, search: str | None, texts: Texts, next_token: Figures) -> Row:
        figures = loop_figures(list(map(self._folder.text, texts))) | repetition_figures(texts)
        if self._folder.has_subwords:
            figures |= repetition_figures([self._folder.text(t).split() for t in texts], "word-")
        if self._judge and (judged := self._judge(self._prefixes, texts)):
            figures["judge-ppl"] = judged
        figures |= frequency_figures(texts, self._human.tolist())
        return Row(model, search, texts, next_token, figures)

    def _signature(self, blocks: int) -> str:
        parts = asdict(self._settings) | {
            "blocks": blocks,
            "prefixes": len(self._prefixes),
            "data": digest_rows(self._folder.path / self._settings.split)[:8],
        }
        del parts["max_tokens"], parts["frames"]
        return signature(parts, self._placement)
