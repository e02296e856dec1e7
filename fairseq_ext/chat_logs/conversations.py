"""Prompts, and the answers that some of them have."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fairseq_ext.chat_logs.apis.fields import Fields
from fairseq_ext.chat_logs.apis.streams import read_log
from fairseq_ext.chat_logs.call_loops import ends_in_call_loop
from fairseq_ext.chat_logs.exchanges import Exchange, read_exchange
from fairseq_ext.chat_logs.histories import Histories
from fairseq_ext.chat_logs.messages import Message, first_loop, is_silent, said
from fairseq_ext.chat_logs.records import Record
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import name_lines, one_line

logger = logging.getLogger(__name__)

_NAMED_KINDS = 5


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
        """Make the conversation of an exchange's first answer. A blank answer is none."""
        answer = next((one for one in exchange.answers[:1] if not is_silent(one)), None)
        prompt = exchange.turns if exchange.instructions else exchange.prompt
        more = exchange.tools, exchange.template_kwargs, exchange.custom_id
        found = cls(place, prompt or "", answer, *more)
        if all(map(is_silent, found.messages)):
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


def read_exchanges(path: Path) -> Iterator[tuple[Record, Exchange | None]]:
    """Read each record of a log with its whole prompt. Plain text has no exchange."""
    histories = Histories()
    for record in read_log(path):
        if isinstance(record.value, str):
            yield record, None
        else:
            yield record, histories.restore(read_exchange(record.value, record.place))


def read_conversations(path: Path, template_kwargs: Fields | None = None) -> list[Conversation]:
    """Read the prompts of a log that a text model can be given. Plain text holds one a line.

    An answer that loops, or that is more than text, is no example, so counts as none. The keys of
    `template_kwargs` win over those of a line.
    """
    found = []
    left_out: list[int] = []
    kinds: set[str] = set()
    looping = []
    mixed = []
    for record, exchange in read_exchanges(path):
        if record.value == "":
            continue
        if exchange and exchange.not_text:
            left_out.append(record.number)
            kinds.update(exchange.not_text)
            continue
        one = _conversation(record, exchange)
        one.template_kwargs |= template_kwargs or {}
        if one.answer and _answer_loops(one.messages, one.answer):
            looping.append(record.number)
            one.answer = None
        elif one.answer and "not_text" in one.answer:
            mixed.append(record.number)
            one.answer = None
        found.append(one)

    held = one_line(", ".join(sorted(kinds)[:_NAMED_KINDS]))
    if left_out and not found:
        raise InputError(f"{path}: every prompt holds what a text model cannot be given ({held})")
    if not found:
        raise InputError(f"{path} is empty")
    if left_out:
        logger.warning(
            "%s, %s: left out %d of %d prompts, which hold what a text model cannot be given (%s)",
            path,
            name_lines(left_out),
            len(left_out),
            len(left_out) + len(found),
            held,
        )
    for lines, fault in ((looping, "loops"), (mixed, "is more than text")):
        if lines:
            where = name_lines(lines)
            logger.info("%s, %s: the answer %s, so only the prompt is used", path, where, fault)
    return found


def _answer_loops(prompt: list[Message], answer: Message) -> bool:
    return first_loop(answer) is not None or ends_in_call_loop([*prompt, answer])


def _conversation(record: Record, exchange: Exchange | None) -> Conversation:
    if exchange is None:
        return Conversation(record.place, str(record.value))
    if exchange.prompt is None:
        has = ", ".join(map(repr, record.value)) or "no keys"
        raise InputError(f"{record.place}: needs 'messages' or 'prompt', but has {has}")
    return Conversation.of(exchange, record.place)
