"""A translation folder: how stock Transformers translate its sources."""

from functools import partial
from pathlib import Path

from fairseq.models.transformer import TransformerModelBase

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.decoded import cutter, is_cut, read_translations
from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Figures, spread
from fairseq_ext.evaluate.answers import AnswerData
from fairseq_ext.evaluate.driver import Subject, perplexity, scored
from fairseq_ext.evaluate.table import Answer, Settings, Texts, Words
from fairseq_ext.hf.pretrained import is_checkpoint
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.tokenization.joining import piece_text
from fairseq_ext.tokenization.special_ids import EOS


class Translations(AnswerData):
    words = Words("Source", "Translations")

    def __init__(self, folder: PreparedFolder, settings: Settings, placement: Placement) -> None:
        super().__init__(settings, placement, 200)
        self._folder = folder
        sources = folder.sources(settings.split)
        self._chosen = spread(len(sources), settings.prefixes)
        self._sources = [sources[i].tolist() for i in self._chosen]
        self.shown = [
            folder.source_dictionary.string(s, folder.subword_scheme) for s in self._sources
        ]
        self.references = [[] for _ in self._chosen]
        if folder.has_references(settings.split):
            references = folder.targets(settings.split, REFERENCES)
            self.references = [references[i][:-1].tolist() for i in self._chosen]

    def text(self, tokens: list[int]) -> str:
        dictionary = self._folder.target_dictionary
        return piece_text([dictionary[token] for token in tokens], self._folder.subword_scheme)

    def load(self, path: str) -> Subject:
        model = self._build(path)
        prompts = [Prompt([EOS], source) for source in self._sources]

        def likelihood(texts: Texts, column: str = "judge-ppl") -> Figures:
            whole = [[*text, EOS] if any(texts) else [] for text in texts]
            return perplexity(scored(model, prompts, whole, path, column), column)

        next_token = partial(likelihood, self.references, "ppl")
        return Subject(model, prompts, (EOS,), next_token, likelihood)

    def _build(self, path: str) -> FairseqModel:
        folder = self._folder
        module = None
        if is_checkpoint(path):
            checkpoint = Checkpoint(Path(path))
            if issubclass(checkpoint.kind, TransformerModelBase):
                checkpoint.check_direction(folder.source_lang, folder.target_lang)
                module = checkpoint.build(folder.source_dictionary, folder.target_dictionary)
        if module is None or not FairseqModel(module).is_stock:
            raise InputError(
                f"{path} is no stock Transformer for translation; give its output as --compare, or "
                "for a nat_fertility model use evaluate-mt"
            )
        longest = max(map(len, self._sources)), max(map(len, self.references)) + 1
        if any(size > most for size, most in zip(longest, module.max_positions(), strict=True)):
            raise InputError(f"the split has a sentence that is too long for {path}; remove it")
        return FairseqModel(module.to(*self.placement))

    def read(self, file: Path) -> list[Answer]:
        folder = self._folder
        split = self.settings.split
        lines = read_translations(folder, split, file, "HD")
        cut = str.split if is_cut(lines, folder.subword_scheme) else cutter(folder, split)
        index = folder.target_dictionary.index
        return [Answer([index(piece) for piece in cut(lines[i])], True) for i in self._chosen]

    def describe(self) -> dict[str, object]:
        return {
            "split": self.settings.split,
            "direction": f"{self._folder.source_lang}-{self._folder.target_lang}",
            "sources": len(self._sources),
            "continuation_length": self.length,
            "judge": self.settings.judge,
            "seed": self.settings.seed,
        }
