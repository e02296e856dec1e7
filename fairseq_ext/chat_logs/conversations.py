"""The prompts of a log, each with all its earlier turns, and the answers that some of them have."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fairseq_ext.chat_logs.apis.streams import read_log
from fairseq_ext.chat_logs.exchanges import Exchange, read_exchange
from fairseq_ext.chat_logs.fields import Fields
from fairseq_ext.chat_logs.loops import ends_in_call_loop, first_loop
from fairseq_ext.chat_logs.messages import Message, as_turns, is_silent, make_turn
from fairseq_ext.chat_logs.records import Record
from fairseq_ext.errors import InputError
from fairseq_ext.files.display import name_lines, one_line

logger = logging.getLogger(__name__)

_NAMED_KINDS = 5  # A message names at most so many kinds of what is not text.
_LOST_TURNS = "earlier turns that are not in the log"


@dataclass
class Conversation:
    """A prompt, perhaps with its answer, and all else that a chat template needs to write it."""

    place: str
    """The file and line, for messages."""
    prompt: str | list[Message]
    answer: Message | None = None
    tools: list[Any] | None = None
    template_kwargs: Fields = field(default_factory=dict)
    custom_id: str | None = None

    @classmethod
    def from_exchange(cls, exchange: Exchange, place: str) -> "Conversation":
        """Make the conversation of an exchange's first answer. A blank answer is none."""
        answer = None
        if exchange.answers and not is_silent(exchange.answers[0]):
            answer = exchange.answers[0]
        prompt = exchange.turns if exchange.instructions else exchange.prompt
        if not prompt or all(is_silent(turn) for turn in as_turns(prompt)):
            raise InputError(f"{place}: the prompt is empty")
        return cls(
            place=place,
            prompt=prompt,
            answer=answer,
            tools=exchange.tools,
            template_kwargs=exchange.template_kwargs,
            custom_id=exchange.custom_id,
        )

    @property
    def messages(self) -> list[Message]:
        """All that comes before the answer."""
        return as_turns(self.prompt)

    @property
    def question(self) -> str:
        """The prompt as a reader is shown it."""
        turns = self.messages
        if len(turns) == 1:
            return turns[0]["content"]
        return "\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in turns)

    def with_texts(self, request: str, answer: str) -> "Conversation":
        """Return another request and its answer, under the same settings of the template."""
        return replace(self, prompt=request, answer=make_turn("assistant", answer), tools=None)

    def json_line(self) -> str:
        """Return the JSON line that `read_conversations` reads as this conversation."""
        fields = {
            "prompt": self.prompt,
            "completion": [self.answer] if self.answer else None,
            "tools": self.tools,
            "chat_template_kwargs": self.template_kwargs,
            "custom_id": self.custom_id,
        }
        given = {key: value for key, value in fields.items() if value}
        return json.dumps(given, ensure_ascii=False) + "\n"


def read_conversations(path: Path, template_kwargs: Fields | None = None) -> list[Conversation]:
    """Read the prompts of a log that a text model can be given. Plain text holds one a line.

    An answer that loops, or that is more than text, is no example, so counts as none. The keys of
    `template_kwargs` win over those of a line.
    """
    conversations = []
    omissions = _Omissions()
    for record, exchange in read_exchanges(path):
        if record.value == "":
            continue
        if exchange is not None and exchange.not_text:
            omissions.prompts.append(record.number)
            omissions.kinds.update(exchange.not_text)
            continue
        conversation = _make_conversation(record, exchange)
        if template_kwargs:
            conversation.template_kwargs |= template_kwargs
        answer = conversation.answer
        if answer and _answer_loops(conversation.messages, answer):
            omissions.looping_answers.append(record.number)
            conversation.answer = None
        elif answer and "not_text" in answer:
            omissions.mixed_answers.append(record.number)
            conversation.answer = None
        conversations.append(conversation)

    if conversations:
        omissions.log(path, kept=len(conversations))
        return conversations
    if omissions.prompts:
        kinds = omissions.name_kinds()
        raise InputError(f"{path}: every prompt holds what a text model cannot be given ({kinds})")
    raise InputError(f"{path} is empty")


@dataclass
class _Omissions:
    """The lines of a log whose prompt or answer is not used."""

    prompts: list[int] = field(default_factory=list)
    kinds: set[str] = field(default_factory=set)
    """What those prompts hold that is not text."""
    looping_answers: list[int] = field(default_factory=list)
    mixed_answers: list[int] = field(default_factory=list)
    """Those that are more than text."""

    def name_kinds(self) -> str:
        first_kinds = sorted(self.kinds)[:_NAMED_KINDS]
        return one_line(", ".join(first_kinds))

    def log(self, path: Path, kept: int) -> None:
        if self.prompts:
            logger.warning(
                "%s, %s: left out %d of %d prompts, which hold what a text model cannot be given "
                "(%s)",
                path,
                name_lines(self.prompts),
                len(self.prompts),
                len(self.prompts) + kept,
                self.name_kinds(),
            )
        faults = {"loops": self.looping_answers, "is more than text": self.mixed_answers}
        for fault, lines in faults.items():
            if lines:
                where = name_lines(lines)
                logger.info("%s, %s: the answer %s, so only the prompt is used", path, where, fault)


def _answer_loops(prompt: list[Message], answer: Message) -> bool:
    return first_loop(answer) is not None or ends_in_call_loop([*prompt, answer])


def _make_conversation(record: Record, exchange: Exchange | None) -> Conversation:
    if exchange is None:
        return Conversation(record.place, str(record.value))
    if exchange.prompt is None:
        keys = ", ".join(repr(key) for key in record.value) or "no keys"
        raise InputError(f"{record.place}: needs 'messages' or 'prompt', but has {keys}")
    return Conversation.from_exchange(exchange, record.place)


def read_exchanges(path: Path) -> Iterator[tuple[Record, Exchange | None]]:
    """Read each record of a log with its whole prompt. Plain text has no exchange.

    Where a server kept the earlier turns, a request names them by an id, and they are taken from
    the log.
    """
    by_id: dict[str, Exchange] = {}
    for record in read_log(path):
        if isinstance(record.value, str):
            yield record, None
            continue
        exchange = read_exchange(record.value, record.place)
        if exchange.prompt is not None:
            exchange = _restore_history(exchange, by_id)
            if exchange.id:
                by_id[exchange.id] = exchange
        yield record, exchange


def _restore_history(exchange: Exchange, by_id: dict[str, Exchange]) -> Exchange:
    """Give an exchange the turns that it only refers to, or else note that they are lost."""
    if not exchange.previous_id:
        return exchange
    if exchange.previous_id in by_id:
        return _prepend_exchange(by_id[exchange.previous_id], exchange)
    if _opens_conversation(exchange):
        return exchange
    return exchange._replace(not_text=(*exchange.not_text, _LOST_TURNS))


def _opens_conversation(exchange: Exchange) -> bool:
    """Tell whether an exchange could be the first request to a stored conversation."""
    has_results = any(turn["role"] == "tool" for turn in exchange.turns)
    return exchange.id == exchange.previous_id and not has_results


def _prepend_exchange(earlier: Exchange, exchange: Exchange) -> Exchange:
    """Put an earlier exchange before a request. Its `instructions` do not carry over."""
    turns = list(earlier.own_turns)
    not_text = [*earlier.not_text, *exchange.not_text]
    if earlier.answers:
        answer = earlier.answers[0]
        turns.append(answer)
        not_text += answer.get("not_text", ())
    turns += exchange.own_turns
    return exchange._replace(prompt=turns, not_text=tuple(dict.fromkeys(not_text)))
