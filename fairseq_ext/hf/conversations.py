"""Prompts, and the answers that some of them have."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import name_lines
from fairseq_ext.hf.exchanges import Exchange, Fields, read_exchange
from fairseq_ext.hf.messages import Message, first_loop, parts_of, said
from fairseq_ext.hf.records import Record, read_records

logger = logging.getLogger(__name__)


@dataclass
class Conversation:
    place: str
    """The file and line, for messages."""
    prompt: str | list[Message]
    answer: Message | None = None
    tools: list[Any] | None = None
    template_kwargs: Fields = field(default_factory=dict)
    custom_id: str | None = None

    @classmethod
    def of(cls, exchange: Exchange, place: str) -> "Conversation":
        """A blank answer is none."""
        answer = next((one for one in exchange.answers[:1] if parts_of(one)), None)
        more = exchange.tools, exchange.template_kwargs, exchange.custom_id
        found = cls(place, exchange.prompt or "", answer, *more)
        if not any(map(parts_of, found.messages)):
            raise InputError(f"{place}: the prompt is empty")
        return found

    @property
    def messages(self) -> list[Message]:
        """All that comes before the answer."""
        return [said("user", self.prompt)] if isinstance(self.prompt, str) else self.prompt

    @property
    def question(self) -> str:
        """The prompt as a reader is shown it."""
        if len(self.messages) == 1:
            return self.messages[0]["content"]
        return "\n".join(f"{m['role']}: {m.get('content') or ''}" for m in self.messages)

    def made_up(self, request: str, answer: str) -> "Conversation":
        """Another conversation, under the same settings of the template."""
        return replace(self, prompt=request, answer=said("assistant", answer), tools=None)

    def line(self) -> str:
        """The JSON line that `read_conversations` reads as this."""
        fields = {
            "prompt": self.prompt,
            "completion": self.answer and [self.answer],
            "tools": self.tools,
            "chat_template_kwargs": self.template_kwargs,
            "custom_id": self.custom_id,
        }
        given = {key: value for key, value in fields.items() if value}
        return json.dumps(given, ensure_ascii=False) + "\n"


def read_conversations(path: Path, template_kwargs: Fields | None = None) -> list[Conversation]:
    """Plain text holds one prompt a line. An answer that loops is no example, so counts as none.

    The keys of `template_kwargs` win over those of a line.
    """
    found, looping = [], []
    for record in read_records(path):
        if record.value == "":
            continue
        found.append(one := _conversation(record))
        one.template_kwargs |= template_kwargs or {}
        if one.answer and first_loop(one.answer):
            looping.append(record.number)
            one.answer = None
    if not found:
        raise InputError(f"{path} is empty")
    if looping:
        logger.info(
            "%s, %s: the answer loops, so only the prompt is used", path, name_lines(looping)
        )
    return found


def _conversation(record: Record) -> Conversation:
    _, place, value = record
    if isinstance(value, str):
        return Conversation(place, value)
    exchange = read_exchange(value, place)
    if exchange.prompt is None:
        has = ", ".join(map(repr, value)) or "no keys"
        raise InputError(f"{place}: needs 'messages' or 'prompt', but has {has}")
    return Conversation.of(exchange, place)
