"""The table for a translation folder: how stock Transformers translate its sources."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from fairseq.data import data_utils
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor
from tqdm import tqdm

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.decoded import cutter, is_cut, read_translations
from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.errors import InputError, overflow
from fairseq_ext.estimates import Figures, spread
from fairseq_ext.hf.pretrained import is_checkpoint
from fairseq_ext.pieces import piece_text
from fairseq_ext.unlikelihood.answering import (
    CACHE_POSITIONS,
    Stops,
    decode,
    like_sizes,
)
from fairseq_ext.unlikelihood.cache import Stepper
from fairseq_ext.unlikelihood.continuation import check_decoder
from fairseq_ext.unlikelihood.evaluation.answers import Answer, Scorer, draws
from fairseq_ext.unlikelihood.evaluation.table import (
    Model,
    Settings,
    Table,
    Texts,
    Words,
    perplexity,
    signature,
)
from fairseq_ext.unlikelihood.output_layer import is_stock, logits
from fairseq_ext.unlikelihood.search import TEXT, GenerationConfig

_LENGTH = 200  # By default, the most tokens of a translation.


class _TranslationStep(Stepper):
    """It never chooses padding."""

    def __call__(self, tokens: Tensor) -> Tensor:
        scores = super().__call__(tokens)
        scores[:, self._decoder.padding_idx] = -torch.inf
        return scores


class TranslationEvaluation:
    def __init__(self, folder: PreparedFolder, settings: Settings, placement: Placement) -> None:
        self._folder, self._settings, self._placement = folder, settings, placement
        self._length, split = settings.continuation_length or _LENGTH, settings.split
        self._pad, self._eos = folder.target_dictionary.pad(), folder.target_dictionary.eos()
        sources = folder.sources(split)
        self._chosen = spread(len(sources), settings.prefixes)
        self._sources = [sources[i] for i in self._chosen]
        self._references: Texts = [[] for _ in self._chosen]
        if folder.has_references(split):
            references = folder.targets(split, REFERENCES)
            self._references = [references[i][:-1].tolist() for i in self._chosen]

    @torch.no_grad()
    def table(self, models: list[Model], files: list[Path]) -> Table:
        """One model is in memory at a time."""
        folder, settings = self._folder, self._settings
        scorer = Scorer(self._references, settings.continuation_length, self._text)
        compared = [scorer.row(str(file), None, self._read(file), {}) for file in files]
        judge = self._load(settings.judge) if settings.judge else None
        rows = []
        for path, searches in models:
            model = self._load(path)
            figures = self._likelihood(model, self._references, path, "ppl")
            for name, search in searches.items():
                rows.append(scorer.row(path, name, self._translate(model, search, name), figures))
        human, rows = scorer.human_row(), rows + compared
        for row in filter(None, [human, *rows]) if judge else ():
            row.text |= self._likelihood(judge, row.continuations, "the judge", "judge-ppl")
        sources = [folder.source_dictionary.string(s, folder.subword_scheme) for s in self._sources]
        parts = {
            "split": settings.split,
            "direction": f"{folder.source_lang}-{folder.target_lang}",
            "sources": len(sources),
            "continuation_length": self._length,
            "judge": settings.judge,
            "seed": settings.seed,
        }
        words = Words("Source", "Translations")
        return Table(signature(parts, self._placement), words, sources, self._text, human, rows)

    def _text(self, tokens: list[int]) -> str:
        dictionary = self._folder.target_dictionary
        return piece_text([dictionary[token] for token in tokens], self._folder.subword_scheme)

    def _read(self, file: Path) -> list[Answer]:
        folder, split = self._folder, self._settings.split
        lines = read_translations(folder, split, file, "HD")
        cut = str.split if is_cut(lines, folder.subword_scheme) else cutter(folder, split)
        index = folder.target_dictionary.index
        return [Answer([index(piece) for piece in cut(lines[i])], True) for i in self._chosen]

    def _load(self, path: str) -> TransformerModelBase:
        folder = self._folder
        model = None
        if is_checkpoint(path):
            checkpoint = Checkpoint(Path(path))
            if issubclass(checkpoint.kind, TransformerModelBase):
                checkpoint.check_direction(folder.source_lang, folder.target_lang)
                model = checkpoint.build(folder.source_dictionary, folder.target_dictionary)
        if model is None or not is_stock(model.decoder):
            raise InputError(
                f"{path} is no stock Transformer for translation; give its output as --compare, or "
                "for a nat_fertility model use evaluate-mt"
            )
        check_decoder(model.decoder, 1)
        longest = max(map(len, self._sources)), max(map(len, self._references)) + 1
        if any(size > most for size, most in zip(longest, model.max_positions(), strict=True)):
            raise InputError(f"the split has a sentence that is too long for {path}; remove it")
        return model.to(*self._placement)

    def _batches(self, sizes: list[int], beam: int = 1) -> Iterator[list[int]]:
        most = (self._settings.max_tokens or CACHE_POSITIONS) // beam
        return like_sizes(sizes, 0, most, self._placement.device)

    def _padded(self, rows: list[Tensor], left: bool = False) -> Tensor:
        return data_utils.collate_tokens(rows, self._pad, left_pad=left).to(self._placement.device)

    def _translate(
        self, model: TransformerModelBase, search: GenerationConfig, label: str
    ) -> list[Answer]:
        stops = Stops((self._eos,), min(self._length, model.decoder.max_positions()))
        uniforms = draws(len(self._sources), stops.length, self._settings.seed)
        found: dict[int, Tensor] = {}
        sizes = [len(source) + stops.length for source in self._sources]
        for batch in tqdm(list(self._batches(sizes, search.beam)), label):
            sources = self._padded([self._sources[i] for i in batch], left=True)
            step = _TranslationStep(model.decoder, stops.length, model.encoder(sources))
            starts, own = torch.full_like(sources[:, :1], self._eos), uniforms[batch]
            limits = [stops.length] * len(batch)
            records = decode(step, starts, search, stops, limits, own.to(sources.device))
            found.update(zip(batch, records, strict=True))
        return [Answer.decoded(found[i][TEXT].tolist(), stops.ends) for i in range(len(found))]

    def _likelihood(
        self, model: TransformerModelBase, texts: Texts, name: str, column: str
    ) -> Figures:
        """The perplexity of translations with their end-of-sentence, unless all are empty."""
        if not any(texts):
            return {}
        losses = torch.zeros(len(texts))
        sizes = [max(len(s), len(t) + 1) for s, t in zip(self._sources, texts, strict=True)]
        for batch in self._batches(sizes):
            sources = self._padded([self._sources[i] for i in batch], left=True)
            inputs = self._padded([torch.tensor([self._eos, *texts[i]]) for i in batch])
            features, _ = model.decoder.extract_features(inputs, model.encoder(sources))
            for row, i in zip(features, batch, strict=True):
                wanted = torch.tensor([*texts[i], self._eos], device=row.device)
                scores = logits(model.decoder, row[: len(wanted)]).float()
                losses[i] = float(F.cross_entropy(scores, wanted, reduction="sum"))
        if not losses.isfinite().all():
            raise overflow(name)
        return {column: perplexity(losses.tolist(), [len(text) + 1 for text in texts])}
