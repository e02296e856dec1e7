"""The table for prompts: how chat models answer them."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.errors import InputError, overflow
from fairseq_ext.estimates import Figures, mean, spread
from fairseq_ext.hf.chat_folder import ChatFolder
from fairseq_ext.hf.conversations import Conversation
from fairseq_ext.hf.decoder import CausalDecoder
from fairseq_ext.hf.messages import said, whole_text
from fairseq_ext.hf.model import load_checkpoint
from fairseq_ext.hf.pretrained import check_causal, is_checkpoint, load_pretrained
from fairseq_ext.hf.template import Example, Template
from fairseq_ext.ops.candidates import ends_repeat
from fairseq_ext.ops.loops import RULE_NGRAM
from fairseq_ext.unlikelihood.answering import (
    ANSWER_LENGTH,
    CACHE_POSITIONS,
    Stops,
    answer_prompts,
    like_sizes,
    padded,
)
from fairseq_ext.unlikelihood.evaluation.answers import Answer, Scorer, draws
from fairseq_ext.unlikelihood.evaluation.compared import read_compared
from fairseq_ext.unlikelihood.evaluation.frames import frame_examples
from fairseq_ext.unlikelihood.evaluation.table import (
    Model,
    Row,
    Settings,
    Table,
    Words,
    perplexity,
    signature,
)
from fairseq_ext.unlikelihood.search import TEXT, GenerationConfig

_SCORED_TOKENS = 2048


class ChatEvaluation:
    """Lengths and repeats are counted in the folder's tokens, or else in the first model's."""

    def __init__(
        self,
        folder: ChatFolder | None,
        conversations: list[Conversation],
        settings: Settings,
        placement: Placement,
    ) -> None:
        self._folder, self._settings, self._placement = folder, settings, placement
        self._total, self._length = (
            len(conversations),
            settings.continuation_length or ANSWER_LENGTH,
        )
        self._chosen = spread(self._total, settings.prefixes)
        self._conversations = [conversations[i] for i in self._chosen]

    def table(self, models: list[Model], files: list[Path]) -> Table:
        """One model is in memory at a time."""
        names = filter(None, [*(model.path for model in models), self._settings.judge])
        if not self._folder and (path := next(filter(is_checkpoint, names), None)):
            raise InputError(
                f"{path} needs the chat folder that it was trained on; give that as DATA, and the "
                "prompts as --prompts"
            )
        if not (self._folder or models):
            raise InputError("give a Hugging Face model as --path, in whose tokens to count")
        compared = {
            file: read_compared(file, self._total, self._chosen, self._conversations)
            for file in files
        }
        ours = self._folder.template if self._folder else Template.load(models[0].path)
        given = [ours.plain(whole_text(one.answer)) for one in self._conversations]
        prompts = [one.question for one in self._conversations]
        scorer = Scorer(given, self._settings.continuation_length, ours.text, prompts)
        judge = self._judge()
        rows = [row for model in models for row in self._rows(model, ours, scorer)]
        for file, texts in compared.items():
            answers = [Answer(ours.plain(text.text), text.ended) for text in texts]
            rows.append(scorer.row(str(file), None, answers, {}))
        human = scorer.human_row()
        for row in filter(None, [human, *rows]) if judge else ():
            row.text |= judge(list(map(ours.text, row.continuations)))
        return Table(self._signature(), Words("Prompt", "Answers"), prompts, ours.text, human, rows)

    def _load(self, path: str) -> tuple[CausalDecoder, Template]:
        if not is_checkpoint(path):
            network, tokenizer = load_pretrained(path)
            check_causal(network, path)
            return CausalDecoder(network).to(*self._placement), Template.of(network, tokenizer)
        assert self._folder
        model = load_checkpoint(Path(path), self._folder)
        return model.decoder.to(*self._placement), self._folder.template

    def _rows(self, model: Model, ours: Template, scorer: Scorer) -> list[Row]:
        decoder, template = self._load(model.path)
        examples = list(map(template.encode, self._conversations))
        figures, rows = _likelihood(decoder, examples, model.path, "ppl"), []
        frames = frame_examples(template, self._conversations[0], self._settings.frames)
        for column, answers_of_kind in frames.items():
            figures |= _wrong_frames(decoder, answers_of_kind, column)
        is_alike = template.tokenizer.get_vocab() == ours.tokenizer.get_vocab()
        for name, search in model.searches.items():
            answers = self._answers(decoder, template, examples, search, name)
            if not is_alike:
                answers = [Answer(ours.plain(template.text(a.tokens)), a.ended) for a in answers]
            rows.append(scorer.row(model.path, name, answers, figures))
        return rows

    def _answers(
        self,
        decoder: CausalDecoder,
        template: Template,
        examples: list[Example],
        search: GenerationConfig,
        label: str,
    ) -> list[Answer]:
        prompts, stops = [e.prompt for e in examples], Stops(template.ends, self._length)
        uniforms = draws(len(prompts), self._length, self._settings.seed)
        size = self._settings.max_tokens or CACHE_POSITIONS
        found = answer_prompts(decoder, prompts, search, stops, size, uniforms)
        records = dict(iter(tqdm(found, label, len(prompts))))
        return [Answer.decoded(records[i][TEXT].tolist(), stops.ends) for i in range(len(prompts))]

    def _judge(self) -> Any:
        """From a row's answers to their perplexity under the judge, through its own template."""
        if not (name := self._settings.judge):
            return None
        decoder, template = self._load(name)

        def judge(texts: list[str]) -> Figures:
            examples = []
            for one, text in zip(self._conversations, texts, strict=True):
                answer = said("assistant", text) if text.strip() else None
                found = template.encode(replace(one, answer=answer))
                # An answer that was cut off did not choose to end.
                examples.append(found._replace(answer=found.answer[:-1]))
            return _likelihood(decoder, examples, name, "judge-ppl")

        return judge

    def _signature(self) -> str:
        settings = self._settings
        lines = "".join(one.line() for one in self._conversations)
        parts = {
            "split": settings.split,
            "prompts": len(self._chosen),
            "continuation_length": self._length,
            "frames": settings.frames,
            "judge": settings.judge,
            "seed": settings.seed,
            "data": hashlib.sha256(lines.encode()).hexdigest()[:8],
        }
        return signature(parts, self._placement)


@torch.no_grad()
def _predictions(
    decoder: CausalDecoder, examples: list[Example], label: str
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The number of each given answer, its [time] losses, and whether each token came first."""
    device = next(decoder.parameters()).device
    answered = [i for i, example in enumerate(examples) if example.answer]
    texts = [(examples[i].context + examples[i].answer)[:-1] for i in answered]
    batches = list(like_sizes([*map(len, texts)], 0, _SCORED_TOKENS, device))
    for batch in tqdm(batches, label, disable=not batches):
        features, _ = decoder.extract_features(padded([texts[i] for i in batch], True).to(device))
        for row, i in zip(features, (answered[i] for i in batch), strict=True):
            wanted = torch.tensor(examples[i].answer, device=device)
            logits = decoder.output_layer(row[-len(wanted) :]).float()
            losses = F.cross_entropy(logits, wanted, reduction="none")
            yield i, losses.cpu(), (logits.argmax(dim=1) == wanted).cpu()


def _likelihood(decoder: CausalDecoder, examples: list[Example], name: str, column: str) -> Figures:
    """The perplexity of the given answers, whole, if there are any."""
    losses, counts = torch.zeros(len(examples)), [len(example.answer) for example in examples]
    for i, each, _ in _predictions(decoder, examples, column):
        losses[i] = each.sum()
    if not losses.isfinite().all():
        raise overflow(name)
    return {column: perplexity(losses.tolist(), counts)} if any(counts) else {}


def _wrong_frames(decoder: CausalDecoder, examples: list[Example], column: str) -> Figures:
    """The share of frame tokens that are not the model's first choice, if there are any."""
    wrong, counts = [0] * len(examples), [0] * len(examples)
    for i, _, is_first in _predictions(decoder, examples, column):
        frame = ends_repeat(torch.tensor([examples[i].answer]), RULE_NGRAM)[0]
        wrong[i], counts[i] = int((frame & ~is_first).sum()), int(frame.sum())
    return {column: mean(wrong, counts)} if any(counts) else {}
