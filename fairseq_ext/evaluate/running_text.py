"""Running text: the table of Welleck et al. (2019), and two figures that do not favour them."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from fairseq.data import TokenBlockDataset
from omegaconf import DictConfig
from torch import Tensor

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.storage import digest_rows
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Estimate, Figures, bootstrap_mean, count_distinct, evenly_spaced
from fairseq_ext.evaluate.compared import read_compared
from fairseq_ext.evaluate.driver import (
    Data,
    Judge,
    LoadedModel,
    perplexity_figures,
    score_with_progress,
)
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

_CONTINUATION_LENGTH = 100
_WINDOWS = (16, 32, 128, 512)
"""The lengths l of the columns rep/l and wrep/l."""


class _Block(NamedTuple):
    """A stretch of true text. Both are [time]."""

    inputs: Tensor
    targets: Tensor


class _LanguageModel(NamedTuple):
    path: str
    model: FairseqModel
    start: list[int]
    """The tokens that it reads before any text."""
    block_size: int
    """That of its training."""


class RunningText(Data):
    """A language model's split, whose prefixes are continued and whose blocks are predicted.

    The first model's block size is the default for all.
    """

    words = Words("Prefix", "Continuations")
    max_tokens = 8192

    def __init__(self, folder: TextFolder, settings: Settings, placement: Placement) -> None:
        super().__init__(settings, placement, _CONTINUATION_LENGTH)
        self._folder = folder
        self._blocks: list[_Block] = []
        stream = folder.stream(settings.split)
        prefix_length = settings.prefix_length
        passage_length = prefix_length + self.length
        if len(stream) < passage_length:
            raise InputError(
                f"the {settings.split} split has {len(stream)} tokens, fewer than a prefix and its "
                "continuation; lower --prefix-length or --continuation-length"
            )
        passages = stream.unfold(0, size=passage_length, step=prefix_length)
        self._total = len(passages)
        self._chosen = evenly_spaced(self._total, settings.prefixes)
        chosen_passages = passages[self._chosen]
        self._prefixes = chosen_passages[:, :prefix_length].tolist()
        self._human_texts = chosen_passages[:, prefix_length:].tolist()
        self.shown = [folder.text(prefix) for prefix in self._prefixes]

    def text(self, tokens: list[int]) -> str:
        return self._folder.text(tokens)

    def load_model(self, path: str) -> LoadedModel:
        cfg, module = self._build_module(path)
        module.eval().requires_grad_(requires_grad=False)
        model = FairseqModel(module.to(self.placement.device, self.placement.dtype))
        start = [self._folder.dictionary.bos()] if cfg.task.add_bos_token else []
        prompts = [Prompt(start + prefix) for prefix in self._prefixes]

        def judge(texts: Texts) -> Figures:
            scores = score_with_progress(model, prompts, texts, path, "judging")
            return perplexity_figures(scores, "judge-ppl")

        language_model = _LanguageModel(path, model, start, cfg.task.tokens_per_sample)
        measure = partial(self._measure_next_token, language_model)
        return LoadedModel(model, prompts, ends=(), measure_next_token=measure, judge=judge)

    def _build_module(self, path: str) -> tuple[DictConfig, torch.nn.Module]:
        """Build a fairseq model with its settings, from a checkpoint or from a GPT-2."""
        folder = self._folder
        if is_checkpoint(path):
            checkpoint = Checkpoint(Path(path))
            return checkpoint.cfg, checkpoint.build_language_model(folder.dictionary)
        network, tokenizer = load_pretrained(path)
        vocabulary = folder.tokenizer.get_vocab() if folder.tokenizer else None
        if network.config.model_type != "gpt2" or tokenizer.get_vocab() != vocabulary:
            raise InputError(
                f"{path} is no GPT-2 with the tokenizer of {folder.path}; to measure it as it is, "
                "give a file of prompts as DATA"
            )
        return as_stock_model(network, tokenizer, folder.dictionary, folder.path)

    def _measure_next_token(self, measured: _LanguageModel) -> Figures:
        if not self._blocks:
            if not self.settings.tokens_per_sample:
                self.settings.tokens_per_sample = measured.block_size
            self._blocks = self._cut_blocks()
        prompts = [Prompt(measured.start + block.inputs[:1].tolist()) for block in self._blocks]
        targets = [block.targets.tolist() for block in self._blocks]
        scores = score_with_progress(measured.model, prompts, targets, measured.path, "ppl")
        predictions = [block_scores.best for block_scores in scores]
        return perplexity_figures(scores, "ppl") | _prediction_figures(self._blocks, predictions)

    def _cut_blocks(self) -> list[_Block]:
        """Cut the blocks that `fairseq-eval-lm` scores, or an evenly spaced subset."""
        settings = self.settings
        rows = self._folder.rows(settings.split)
        dataset = TokenBlockDataset(
            rows,
            rows.sizes,
            block_size=settings.tokens_per_sample,
            pad=self._folder.dictionary.pad(),
            eos=self._folder.dictionary.eos(),
            break_mode=settings.sample_break_mode,
            include_targets=True,
        )
        blocks = []
        for index in evenly_spaced(len(dataset), settings.blocks):
            inputs, targets, _ = dataset[index]
            blocks.append(_Block(inputs, targets))
        return blocks

    def load_judge(self, path: str) -> Judge:
        """Load a checkpoint with the folder's dictionary, or a Hugging Face model to read text."""
        if is_checkpoint(path):
            return super().load_judge(path)
        network, tokenizer = load_pretrained(path)
        model = HuggingFaceModel(network).to(self.placement.device, self.placement.dtype)

        def retokenize(tokens: list[int]) -> list[int]:
            return tokenizer.encode(self.text(tokens), add_special_tokens=False)

        prompts = [Prompt(retokenize(prefix)) for prefix in self._prefixes]

        def judge(texts: Texts) -> Figures:
            own_texts = []
            for prompt, text in zip(prompts, texts, strict=True):
                own_texts.append(retokenize(text) if prompt.tokens else [])
            scores = score_with_progress(model, prompts, own_texts, path, "judging")
            return perplexity_figures(scores, "judge-ppl")

        return judge

    def read_answers(self, file: Path) -> list[Answer]:
        strings = [one.text for one in read_compared(file, self._total, self._chosen)]
        texts = encode_text(self._folder, strings)
        return [Answer(tokens[: self.length], ended=False) for tokens in texts]

    def measure_row(
        self, model: str, search: str | None, answers: list[Answer], next_token: Figures
    ) -> Row:
        texts = [answer.tokens for answer in answers]
        strings = [self.text(tokens) for tokens in texts]
        figures = loop_figures(strings) | repetition_figures(texts)
        if self._folder.has_subwords:
            figures |= repetition_figures([string.split() for string in strings], "word-")
        figures |= frequency_figures(texts, self._human_texts)
        return Row(model, search, texts, next_token, figures)

    def human_row(self) -> Row:
        answers = [Answer(tokens, ended=False) for tokens in self._human_texts]
        next_token = _human_figures(self._blocks) if self._blocks else {}
        return self.measure_row(HUMAN, None, answers, next_token)

    def describe_settings(self) -> dict[str, object]:
        settings = asdict(self.settings)
        del settings["max_tokens"]
        del settings["frames"]
        settings["blocks"] = len(self._blocks)
        settings["continuation_length"] = self.length
        settings["prefixes"] = len(self._prefixes)
        settings["data"] = digest_rows(self._folder.path / self.settings.split)[:8]
        return settings


def _prediction_figures(blocks: list[_Block], predictions: list[Tensor]) -> Figures:
    """Measure a model's [time] first choices for each block: acc, rep/l, wrep/l and uniq."""
    are_right = []
    distances = []
    wrong_distances = []  # A right prediction is no wrong repeat, at any distance.
    for block, predicted in zip(blocks, predictions, strict=True):
        is_right = predicted == block.targets
        distance = _distance_back(block.inputs, predicted)
        are_right.append(is_right)
        distances.append(distance)
        wrong_distances.append(distance.masked_fill(is_right, torch.inf))

    figures = {"acc": _share_of_tokens(are_right)}
    figures |= _window_figures("rep", distances)
    figures |= _window_figures("wrep", wrong_distances)
    figures["uniq"] = count_distinct(predicted.tolist() for predicted in predictions)
    return figures


def _human_figures(blocks: list[_Block]) -> Figures:
    """Measure the true tokens as predictions. Being never wrong, they have no acc or wrep."""
    distances = [_distance_back(block.inputs, block.targets) for block in blocks]
    figures = _window_figures("rep", distances)
    figures["uniq"] = count_distinct(block.targets.tolist() for block in blocks)
    return figures


def _window_figures(name: str, distances: list[Tensor]) -> Figures:
    """For each window, find the share of the blocks' [time] distances that lie within it."""
    figures = {}
    for window in _WINDOWS:
        are_within = [distance <= window for distance in distances]
        figures[f"{name}/{window}"] = _share_of_tokens(are_within)
    return figures


def _share_of_tokens(masks: list[Tensor]) -> Estimate:
    """Estimate the share of true values, from each block's [time] booleans."""
    sums = [int(mask.sum()) for mask in masks]
    counts = [len(mask) for mask in masks]
    return bootstrap_mean(sums, counts)


def _distance_back(inputs: Tensor, predictions: Tensor) -> Tensor:
    """Find how many true tokens ago each prediction last came: [time] -> [time].

    That is 1 for the latest input, and infinite for a token that has not come.
    """
    positions = torch.arange(len(inputs))
    distances = (positions[:, None] - positions + 1).float()  # [predictions, inputs]
    is_earlier_match = (predictions[:, None] == inputs) & (distances > 0)
    return distances.masked_fill_(~is_earlier_match, torch.inf).amin(dim=1)
