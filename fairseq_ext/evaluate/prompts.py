"""Prompts: how chat models answer them."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.chat_logs.messages import said, whole_text
from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Figures, mean, spread
from fairseq_ext.evaluate.answers import AnswerData
from fairseq_ext.evaluate.compared import read_compared
from fairseq_ext.evaluate.driver import Subject, perplexity, scored
from fairseq_ext.evaluate.frames import frame_examples
from fairseq_ext.evaluate.table import Answer, Settings, Texts, Words
from fairseq_ext.generate.generation import ANSWER_LENGTH
from fairseq_ext.generate.scoring import Scores
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.model import load_checkpoint
from fairseq_ext.hf.causal.template import Example, Template
from fairseq_ext.hf.pretrained import check_causal, is_checkpoint, load_pretrained
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.ops.candidates import ends_repeat
from fairseq_ext.ops.loops import RULE_NGRAM


class Prompts(AnswerData):
    """Lengths and repeats are counted in the folder's tokens, or else in the first model's."""

    words = Words("Prompt", "Answers")
    can_echo = True

    def __init__(
        self,
        folder: ChatFolder | None,
        conversations: list[Conversation],
        paths: list[str],
        settings: Settings,
        placement: Placement,
    ) -> None:
        super().__init__(settings, placement, ANSWER_LENGTH)
        names = filter(None, [*paths, settings.judge])
        if not folder and (path := next(filter(is_checkpoint, names), None)):
            raise InputError(
                f"{path} needs the chat folder that it was trained on; give that as DATA, and the "
                "prompts as --prompts"
            )
        if not (folder or paths):
            raise InputError("give a Hugging Face model as --path, in whose tokens to count")
        self._folder = folder
        self._ours = folder.template if folder else Template.load(paths[0])
        self._total = len(conversations)
        self._chosen = spread(self._total, settings.prefixes)
        self._conversations = [conversations[i] for i in self._chosen]
        self.shown = [one.question for one in self._conversations]
        self.references = [self._ours.plain(whole_text(one.answer)) for one in self._conversations]

    def text(self, tokens: list[int]) -> str:
        return self._ours.text(tokens)

    def load(self, path: str) -> Subject:
        if self._folder and is_checkpoint(path):
            model = load_checkpoint(Path(path), self._folder).decoder
            template = self._ours
        else:
            network, tokenizer = load_pretrained(path)
            check_causal(network, path)
            model = HuggingFaceModel(network)
            template = Template.of(network, tokenizer)
        model.to(*self.placement)
        examples = list(map(template.encode, self._conversations))

        def scores(each: list[Example], column: str) -> list[Scores]:
            prompts = [Prompt(e.context) for e in each]
            texts = [e.answer for e in each]
            return scored(model, prompts, texts, path, column)

        def next_token() -> Figures:
            figures = perplexity(scores(examples, "ppl"), "ppl")
            kinds = frame_examples(template, self._conversations[0], self.settings.frames)
            for column, each in kinds.items():
                figures |= _wrong_frames(each, scores(each, column), column)
            return figures

        def judge(texts: Texts) -> Figures:
            each = []
            for one, text in zip(self._conversations, map(self.text, texts), strict=True):
                answer = said("assistant", text) if text.strip() else None
                found = template.encode(replace(one, answer=answer))
                # An answer that was cut off did not choose to end.
                each.append(found._replace(answer=found.answer[:-1]))
            return perplexity(scores(each, "judging"), "judge-ppl")

        prompts = [Prompt(example.prompt) for example in examples]
        subject = Subject(model, prompts, template.ends, next_token, judge)
        if template.tokenizer.get_vocab() == self._ours.tokenizer.get_vocab():
            return subject
        return subject._replace(convert=lambda tokens: self._ours.plain(template.text(tokens)))

    def read(self, file: Path) -> list[Answer]:
        texts = read_compared(file, self._total, self._chosen, self._conversations)
        return [Answer(self._ours.plain(text.text), text.ended) for text in texts]

    def describe(self) -> dict[str, object]:
        settings = self.settings
        lines = "".join(one.line() for one in self._conversations)
        return {
            "split": settings.split,
            "prompts": len(self._chosen),
            "continuation_length": self.length,
            "frames": settings.frames,
            "judge": settings.judge,
            "seed": settings.seed,
            "data": hashlib.sha256(lines.encode()).hexdigest()[:8],
        }


def _wrong_frames(examples: list[Example], found: list[Scores], column: str) -> Figures:
    """The share of frame tokens that are not the model's first choice, if there are any."""
    wrong = [0] * len(examples)
    counts = [0] * len(examples)
    for i, example in enumerate(examples):
        if example.answer:
            answer = torch.tensor(example.answer)
            frame = ends_repeat(answer[None], RULE_NGRAM)[0]
            wrong[i] = int((frame & (found[i].best != answer)).sum())
            counts[i] = int(frame.sum())
    return {column: mean(wrong, counts)} if any(counts) else {}
