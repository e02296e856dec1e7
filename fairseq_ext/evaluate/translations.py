"""A translation folder: how stock Transformers translate its sources."""

from pathlib import Path

from fairseq.models.transformer import TransformerModelBase

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.decoded import are_subwords, read_translations, target_cutter
from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Figures, evenly_spaced
from fairseq_ext.evaluate.answers import AnswerData
from fairseq_ext.evaluate.driver import LoadedModel, perplexity_figures, score_with_progress
from fairseq_ext.evaluate.table import Answer, Settings, Texts, Words
from fairseq_ext.hf.pretrained import is_checkpoint
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.tokenization.joining import join_subwords
from fairseq_ext.tokenization.special_ids import EOS

_TRANSLATION_LENGTH = 200


class Translations(AnswerData):
    """The sources of a split, with their references if it has any."""

    words = Words("Source", "Translations")

    def __init__(self, folder: PreparedFolder, settings: Settings, placement: Placement) -> None:
        super().__init__(settings, placement, _TRANSLATION_LENGTH)
        self._folder = folder
        sources = folder.sources(settings.split)
        self._chosen = evenly_spaced(len(sources), settings.prefixes)
        self._sources = [sources[index].tolist() for index in self._chosen]
        dictionary = folder.source_dictionary
        self.shown = [dictionary.string(source, folder.subword_scheme) for source in self._sources]
        if folder.has_references(settings.split):
            references = folder.targets(settings.split, REFERENCES)
            self.references = [references[index][:-1].tolist() for index in self._chosen]
        else:
            self.references = [[] for _ in self._chosen]

    def text(self, tokens: list[int]) -> str:
        dictionary = self._folder.target_dictionary
        return join_subwords([dictionary[token] for token in tokens], self._folder.subword_scheme)

    def load_model(self, path: str) -> LoadedModel:
        module = self._build_transformer(path)
        self._check_lengths(module, path)
        model = FairseqModel(module.to(self.placement.device, self.placement.dtype))
        prompts = [Prompt([EOS], source) for source in self._sources]

        def measure_perplexity(texts: Texts, column: str) -> Figures:
            if not any(texts):
                return {}
            ended = [[*text, EOS] for text in texts]
            return perplexity_figures(
                score_with_progress(model, prompts, ended, path, column), column
            )

        return LoadedModel(
            model,
            prompts,
            ends=(EOS,),
            measure_next_token=lambda: measure_perplexity(self.references, "ppl"),
            judge=lambda texts: measure_perplexity(texts, "judge-ppl"),
        )

    def _build_transformer(self, path: str) -> TransformerModelBase:
        """Build a checkpoint's model, and refuse anything but a stock Transformer."""
        folder = self._folder
        checkpoint = Checkpoint(Path(path)) if is_checkpoint(path) else None
        if checkpoint and issubclass(checkpoint.model_class, TransformerModelBase):
            checkpoint.check_direction(folder.source_lang, folder.target_lang)
            module = checkpoint.build_model(folder.source_dictionary, folder.target_dictionary)
            if FairseqModel(module).is_stock:
                return module
        raise InputError(
            f"{path} is no stock Transformer for translation; give its output as --compare, or "
            "for a nat_fertility model use evaluate-mt"
        )

    def _check_lengths(self, module: TransformerModelBase, path: str) -> None:
        source_limit, target_limit = module.max_positions()
        longest_source = max(len(source) for source in self._sources)
        longest_target = max(len(reference) for reference in self.references) + 1  # With its end
        if longest_source > source_limit or longest_target > target_limit:
            raise InputError(f"the split has a sentence that is too long for {path}; remove it")

    def read_answers(self, file: Path) -> list[Answer]:
        folder = self._folder
        split = self.settings.split
        lines = read_translations(folder, split, file, "HD")
        cut = (
            str.split
            if are_subwords(lines, folder.subword_scheme)
            else target_cutter(folder, split)
        )
        answers = []
        for index in self._chosen:
            tokens = [folder.target_dictionary.index(subword) for subword in cut(lines[index])]
            answers.append(Answer(tokens, ended=True))
        return answers

    def describe_settings(self) -> dict[str, object]:
        return {
            "split": self.settings.split,
            "direction": f"{self._folder.source_lang}-{self._folder.target_lang}",
            "sources": len(self._sources),
            "continuation_length": self.length,
            "judge": self.settings.judge,
            "seed": self.settings.seed,
        }
