"""From conversations to a Hugging Face model's tokens, through its own chat template."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from inspect import signature
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.chat_logs.messages import (
    REASONING_KEYS,
    Message,
    arguments_of,
    as_object,
    as_text,
    reasoning_of,
    said,
    with_arguments,
)
from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.text import printable
from fairseq_ext.hf.pretrained import load_config, load_settings, load_tokenizer
from fairseq_ext.models.hugging_face import max_positions

_PROBE = "Yes"


class Example(NamedTuple):
    prompt: list[int]
    """What the model is given to answer."""
    context: list[int]
    """What comes before the given answer. Few templates make it differ from `prompt`."""
    answer: list[int]
    """The given answer with its end-of-turn token, or nothing."""


class Template:
    """Without a chat template, a prompt is continued as it stands."""

    def __init__(self, tokenizer: Any, config: Any, settings: Any) -> None:
        """`settings` is the model's generation config."""
        self.tokenizer = tokenizer
        self.positions = max_positions(config)
        source = str(tokenizer.chat_template)
        self._knows_developer = "developer" in source
        self._reasoning_keys = [key for key in REASONING_KEYS if _reads_key(source, key)]
        self._words = getattr(config.get_text_config(), "vocab_size", len(tokenizer))
        stops = getattr(settings, "eos_token_id", None)
        stops = stops if isinstance(stops, list) else [stops]
        ends = [self._end_of_turn(), tokenizer.eos_token_id, *stops]
        self.ends: tuple[int, ...] = tuple(dict.fromkeys(t for t in ends if t is not None))
        """The tokens that end an answer."""
        if not self.ends:
            raise InputError("this model has no token that ends a text; give it an eos_token")

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "Template":
        return cls(tokenizer, model.config, model.generation_config)

    @classmethod
    def load(cls, name: str | Path) -> "Template":
        """That of a model on the hub or in a folder, without loading its weights."""
        config = load_config(name)
        return cls(load_tokenizer(name), config, load_settings(name, config))

    def encode(self, conversation: Conversation) -> Example:
        example = self._encode(conversation)
        size = max(len(example.prompt) + 1, len(example.context) + len(example.answer))
        if size > self.positions:
            raise InputError(
                f"{conversation.place}: needs {size} tokens, but the model has {self.positions} "
                "positions; shorten or remove it"
            )
        if (last := max(example.prompt + example.context + example.answer)) >= self._words:
            raise InputError(
                f"{conversation.place}: the model has no embedding for the token "
                f"{self.tokenizer.decode([last])!r}; remove it, or resize the embeddings"
            )
        return example

    def plain(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def text(self, tokens: list[int]) -> str:
        return self.decode([token for token in tokens if token not in self.ends])

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _encode(self, conversation: Conversation) -> Example:
        answer = conversation.answer
        tokenizer = self.tokenizer
        if tokenizer.chat_template:
            prompt = self._render(conversation, None)
            whole = self._render(conversation, answer) if answer else []
        elif isinstance(conversation.prompt, str):
            bare = self.plain(conversation.prompt)
            marked = tokenizer.encode(conversation.prompt, verbose=False)
            first = marked[:1] if marked[:1] != bare[:1] else []  # Not an end-of-text after it.
            prompt = first + bare
            text = conversation.prompt + (answer or {}).get("content", "")
            whole = [*first, *self.plain(text), self.ends[0]] if answer else []
        else:
            raise InputError(
                f"{conversation.place}: this model has no chat template, so it cannot read "
                "messages; give a 'prompt' as text, or take an instruction-tuned model"
            )
        if not prompt:
            raise InputError(f"{conversation.place}: the prompt has no tokens")
        start = _shared(prompt, whole)
        if answer and start < len(prompt) and tokenizer.chat_template:
            # The template writes a finished conversation otherwise. Another answer shows the place.
            other = said("assistant", "0" if answer["content"][:1] != "0" else "A")
            start = _shared(self._render(conversation, other), whole)
        context = whole[: max(start, 1)]
        rest = whole[max(start, 1) :]
        # A template may go on after the turn, as with a line feed, which no model is asked for.
        size = next((n for n, token in enumerate(rest, 1) if token in self.ends), len(rest))
        return Example(prompt, context, rest[:size])

    def _render(self, conversation: Conversation, answer: Message | None) -> list[int]:
        """Return the tokens of a conversation, with an answer or else ready for one."""
        turns = conversation.messages + ([answer] if answer else [])
        messages = [self._in_own_terms(turn) for turn in turns]
        messages = self._with_one_system_prompt(messages)
        try:
            return self._render_calls(conversation, messages, not answer)
        except InputError:
            # That of gpt-oss refuses reasoning and content together before a tool call.
            folded = [self._with_content_as_reasoning(message) for message in messages]
            if folded == messages:
                raise
            return self._render_calls(conversation, folded, not answer)

    def _in_own_terms(self, message: Message) -> Message:
        """Name a turn's role and reasoning as the template does, or it would drop them unseen."""
        if message["role"] == "developer" and not self._knows_developer:
            message = message | {"role": "system"}
        if reasoning := reasoning_of(message):
            message = message | dict.fromkeys(self._reasoning_keys, reasoning)
        return message

    def _with_one_system_prompt(self, messages: list[Message]) -> list[Message]:
        """Join the system prompts that open a conversation, if the template takes only one."""
        opening = list(takewhile(lambda turn: turn["role"] in ("system", "developer"), messages))
        if len(opening) < 2 or self._takes_several_system_prompts:
            return messages
        joined = said("system", "\n\n".join(turn["content"] for turn in opening))
        return [joined, *messages[len(opening) :]]

    @cached_property
    def _takes_several_system_prompts(self) -> bool:
        messages = [said("system", "First."), said("system", "Second."), said("user", "Ready?")]
        with suppress(InputError):
            text = self.decode(self._apply(Conversation("", messages), messages, True))
            return "First." in text and "Second." in text
        return False

    def _with_content_as_reasoning(self, message: Message) -> Message:
        """Move what a turn says before its tool calls to the end of its reasoning."""
        reasoning = reasoning_of(message)
        if not (self._reasoning_keys and reasoning and message.get("tool_calls")):
            return message
        both = f"{reasoning}\n\n{message['content']}".rstrip()
        return message | dict.fromkeys(self._reasoning_keys, both) | {"content": ""}

    def _render_calls(
        self, conversation: Conversation, messages: list[Message], asks: bool
    ) -> list[int]:
        """Apply the template with tool arguments in the form that it needs.

        Most templates want objects. The rest fail, or print them as Python.
        """
        objects = [with_arguments(message, as_object) for message in messages]
        given = [arguments for message in objects for arguments in arguments_of(message)]
        if not given:
            return self._apply(conversation, messages, asks)
        with suppress(InputError):
            text = self.decode(tokens := self._apply(conversation, objects, asks))
            if not any(one and isinstance(one, dict) and str(one) in text for one in given):
                return tokens
        texts = [with_arguments(message, as_text) for message in messages]
        return self._apply(conversation, texts, asks)

    def _apply(self, conversation: Conversation, messages: list[Message], asks: bool) -> list[int]:
        apply = self.tokenizer.apply_chat_template
        kwargs = conversation.template_kwargs
        if kwargs and (own := sorted({*kwargs} & {*signature(apply).parameters} - {"documents"})):
            raise InputError(
                f"{conversation.place}: '{own[0]}' is no variable of a chat template; remove it "
                "from chat_template_kwargs"
            )
        try:
            tools = conversation.tools
            return apply(messages, tools, add_generation_prompt=asks, return_dict=False, **kwargs)
        except (require("jinja2", "hf").TemplateError, TypeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{conversation.place}: the model's chat template refuses it: {printable(cause)}"
            ) from None

    def check_variables(self, names: Iterable[str]) -> None:
        """A template ignores what it does not know, so a misspelt flag would pass unseen."""
        if unused := [name for name in names if name not in str(self.tokenizer.chat_template)]:
            raise InputError(
                f"--chat-template-kwargs: the model's chat template has no variable {unused[0]!r}"
            )

    def _end_of_turn(self) -> int | None:
        """The added token with which the template closes an answer. Settings may not list it."""
        if not self.tokenizer.chat_template:
            return None
        probe = Conversation("a request and its answer", "Ready?")
        text = self.tokenizer.decode(self._render(probe, said("assistant", _PROBE)))
        added = self.tokenizer.added_tokens_decoder
        closing = self.plain(text.rpartition(_PROBE)[2]) if _PROBE in text else []
        return next((t for t in closing if t in added and added[t].content.strip()), None)


def _reads_key(source: str, key: str) -> bool:
    """Tell whether a template's source looks a key up in any object."""
    return re.search(rf"[.'\"]{key}\b", source) is not None


def _shared(first: list[int], second: list[int]) -> int:
    """The length of their common start."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))
