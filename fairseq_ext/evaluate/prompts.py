"""Prompts: how chat models answer them."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.chat_logs.messages import make_turn, whole_text
from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Figures, evenly_spaced
from fairseq_ext.evaluate.answers import AnswerData
from fairseq_ext.evaluate.compared import read_compared
from fairseq_ext.evaluate.driver import (
    LoadedModel,
    Searches,
    perplexity_figures,
    score_with_progress,
)
from fairseq_ext.evaluate.structured_text import structured_text_figures
from fairseq_ext.evaluate.table import Answer, Settings, Texts, Words
from fairseq_ext.generate.generation import ANSWER_LENGTH
from fairseq_ext.generate.scoring import Scores
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.model import load_checkpoint
from fairseq_ext.hf.causal.template import Example, Template
from fairseq_ext.hf.pretrained import check_causal, is_checkpoint, load_pretrained
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.models.protocol import Prompt


class _ChatModel(NamedTuple):
    path: str
    model: HuggingFaceModel
    template: Template

    def score_answers(self, examples: list[Example], label: str) -> list[Scores]:
        prompts = [Prompt(example.context) for example in examples]
        answers = [example.answer for example in examples]
        return score_with_progress(self.model, prompts, answers, self.path, label)


class Prompts(AnswerData):
    """Conversations whose last turn a model writes.

    Lengths and repeats are counted in the folder's tokens, or else in the first model's.
    """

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
        self._folder = folder
        if folder:
            self._template = folder.template
        else:
            _check_need_no_folder(paths, settings.judge)
            self._template = Template.load(paths[0])
        self._total = len(conversations)
        self._chosen = evenly_spaced(self._total, settings.prefixes)
        self._conversations = [conversations[index] for index in self._chosen]
        self.shown = [conversation.question for conversation in self._conversations]
        answers = [whole_text(conversation.answer) for conversation in self._conversations]
        self.references = [self._template.encode_text(answer) for answer in answers]

    def text(self, tokens: list[int]) -> str:
        return self._template.decode_answer(tokens)

    def load_model(self, path: str) -> LoadedModel:
        chat = self._load_chat_model(path)
        chat.model.to(self.placement.device, self.placement.dtype)
        examples = [chat.template.encode(conversation) for conversation in self._conversations]
        has_same_tokens = (
            chat.template.tokenizer.get_vocab() == self._template.tokenizer.get_vocab()
        )

        def convert_tokens(tokens: list[int]) -> list[int]:
            if has_same_tokens:
                return tokens
            return self._template.encode_text(chat.template.decode_answer(tokens))

        return LoadedModel(
            chat.model,
            prompts=[Prompt(example.prompt) for example in examples],
            ends=chat.template.ends,
            measure_next_token=partial(self._measure_next_token, chat, examples),
            judge=partial(self._judge, chat),
            convert_tokens=convert_tokens,
            own_text=chat.template.decode,
            measure_searches=partial(self._check_structured_text, chat),
        )

    def _load_chat_model(self, path: str) -> _ChatModel:
        if self._folder and is_checkpoint(path):
            model = load_checkpoint(Path(path), self._folder, self.placement.dtype).decoder
            return _ChatModel(path, model, self._template)
        network, tokenizer = load_pretrained(path, self.placement.dtype)
        check_causal(network, path)
        return _ChatModel(
            path, HuggingFaceModel(network), Template.from_network(network, tokenizer)
        )

    def _measure_next_token(self, chat: _ChatModel, examples: list[Example]) -> Figures:
        return perplexity_figures(chat.score_answers(examples, "ppl"), "ppl")

    def _check_structured_text(self, chat: _ChatModel, searches: Searches) -> dict[str, Figures]:
        like = self._conversations[0]
        settings = self.settings
        return structured_text_figures(
            chat.model, chat.template, like, settings.frames, settings.seed, searches
        )

    def _judge(self, chat: _ChatModel, texts: Texts) -> Figures:
        """Find a model's perplexity on other answers to the prompts."""
        examples = []
        for conversation, tokens in zip(self._conversations, texts, strict=True):
            text = self.text(tokens)
            answer = make_turn("assistant", text) if text.strip() else None
            example = chat.template.encode(replace(conversation, answer=answer))
            # The end of the turn is not scored: an answer that was cut off did not choose to end.
            examples.append(example._replace(answer=example.answer[:-1]))
        return perplexity_figures(chat.score_answers(examples, "judging"), "judge-ppl")

    def read_answers(self, file: Path) -> list[Answer]:
        compared = read_compared(file, self._total, self._chosen, self._conversations)
        return [Answer(self._template.encode_text(one.text), one.ended) for one in compared]

    def describe_settings(self) -> dict[str, object]:
        settings = self.settings
        lines = "".join(conversation.json_line() for conversation in self._conversations)
        return {
            "split": settings.split,
            "prompts": len(self._chosen),
            "continuation_length": self.length,
            "frames": settings.frames,
            "judge": settings.judge,
            "seed": settings.seed,
            "data": hashlib.sha256(lines.encode()).hexdigest()[:8],
        }


def _check_need_no_folder(paths: list[str], judge: str | None) -> None:
    """Refuse models that cannot be measured without a chat folder."""
    for path in [*paths, judge]:
        if path and is_checkpoint(path):
            raise InputError(
                f"{path} needs the chat folder that it was trained on; give that as DATA, and the "
                "prompts as --prompts"
            )
    if not paths:
        raise InputError("give a Hugging Face model as --path, in whose tokens to count")
