"""Running text: the table of Welleck et al. (2019), and two figures that do not favour them."""

from dataclasses import asdict
from pathlib import Path

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.storage import digest_rows
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Figures, spread
from fairseq_ext.evaluate.compared import read_compared
from fairseq_ext.evaluate.driver import Data, Judge, Subject, perplexity, scored
from fairseq_ext.evaluate.next_token import Block, cut_blocks, human_figures, prediction_figures
from fairseq_ext.evaluate.table import (
    HUMAN,
    Answer,
    Row,
    Settings,
    Texts,
    Words,
    frequency_figures,
    loop_figures,
    repetition_figures,
)
from fairseq_ext.hf.gpt2.conversion import as_stock_model, encode_text
from fairseq_ext.hf.pretrained import is_checkpoint, load_pretrained
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.models.protocol import Prompt


class RunningText(Data):
    """The first model's block size is the default for all."""

    words = Words("Prefix", "Continuations")
    max_tokens = 8192

    def __init__(self, folder: TextFolder, settings: Settings, placement: Placement) -> None:
        super().__init__(settings, placement, 100)
        self._folder = folder
        self._blocks = list[Block]()
        stream = folder.stream(settings.split)
        given = settings.prefix_length
        if len(stream) < given + self.length:
            raise InputError(
                f"the {settings.split} split has {len(stream)} tokens, fewer than a prefix and its "
                "continuation; lower --prefix-length or --continuation-length"
            )
        texts = stream.unfold(0, given + self.length, given)
        self._total = len(texts)
        self._chosen = spread(len(texts), settings.prefixes)
        parts = texts[self._chosen].tensor_split([given], dim=1)
        self._prefixes, self._human = (part.tolist() for part in parts)
        self.shown = list(map(folder.text, self._prefixes))

    def text(self, tokens: list[int]) -> str:
        return self._folder.text(tokens)

    def load(self, path: str) -> Subject:
        folder = self._folder
        dictionary = self._folder.dictionary
        settings = self.settings
        if is_checkpoint(path):
            checkpoint = Checkpoint(Path(path))
            cfg = checkpoint.cfg
            module = checkpoint.build_language_model(dictionary)
        else:
            source, tokenizer = load_pretrained(path)
            ours = folder.tokenizer and folder.tokenizer.get_vocab()
            if source.config.model_type != "gpt2" or tokenizer.get_vocab() != ours:
                raise InputError(
                    f"{path} is no GPT-2 with the tokenizer of {folder.path}; to measure it as it "
                    "is, give a file of prompts as DATA"
                )
            cfg, module = as_stock_model(source, tokenizer, dictionary, folder.path)
        model = FairseqModel(module.eval().requires_grad_(False).to(*self.placement))
        start = [dictionary.bos()] if cfg.task.add_bos_token else []
        prompts = [Prompt(start + prefix) for prefix in self._prefixes]

        def next_token() -> Figures:
            if not self._blocks:
                size = settings.tokens_per_sample or cfg.task.tokens_per_sample
                settings.tokens_per_sample = size
                rows = folder.rows(settings.split)
                mode = settings.sample_break_mode
                self._blocks = cut_blocks(rows, dictionary, size, mode, settings.blocks)
            blocks = self._blocks
            given = [Prompt(start + inputs[:1].tolist()) for inputs, _ in blocks]
            found = scored(model, given, [targets.tolist() for _, targets in blocks], path, "ppl")
            return perplexity(found, "ppl") | prediction_figures(blocks, [x.best for x in found])

        def judge(texts: Texts) -> Figures:
            return perplexity(scored(model, prompts, texts, path, "judging"), "judge-ppl")

        return Subject(model, prompts, (), next_token, judge)

    def load_judge(self, name: str) -> Judge:
        """A checkpoint with the folder's dictionary, or a Hugging Face model, which reads text."""
        if is_checkpoint(name):
            return super().load_judge(name)
        network, tokenizer = load_pretrained(name)
        model = HuggingFaceModel(network).to(*self.placement)

        def encode(tokens: list[int]) -> list[int]:
            return tokenizer.encode(self.text(tokens), add_special_tokens=False)

        prompts = [Prompt(encode(prefix)) for prefix in self._prefixes]

        def judge(texts: Texts) -> Figures:
            own = [encode(text) if p.tokens else [] for p, text in zip(prompts, texts, strict=True)]
            return perplexity(scored(model, prompts, own, name, "judging"), "judge-ppl")

        return judge

    def read(self, file: Path) -> list[Answer]:
        texts = [one.text for one in read_compared(file, self._total, self._chosen)]
        return [Answer(tokens[: self.length], False) for tokens in encode_text(self._folder, texts)]

    def row(
        self, model: str, search: str | None, answers: list[Answer], next_token: Figures
    ) -> Row:
        texts = [answer.tokens for answer in answers]
        said = list(map(self.text, texts))
        figures = loop_figures(said) | repetition_figures(texts)
        if self._folder.has_subwords:
            figures |= repetition_figures([text.split() for text in said], "word-")
        figures |= frequency_figures(texts, self._human)
        return Row(model, search, texts, next_token, figures)

    def human_row(self) -> Row:
        answers = [Answer(tokens, False) for tokens in self._human]
        return self.row(HUMAN, None, answers, human_figures(self._blocks) if self._blocks else {})

    def describe(self) -> dict[str, object]:
        parts = asdict(self.settings) | {
            "blocks": len(self._blocks),
            "continuation_length": self.length,
            "prefixes": len(self._prefixes),
            "data": digest_rows(self._folder.path / self.settings.split)[:8],
        }
        del parts["max_tokens"], parts["frames"]
        return parts
