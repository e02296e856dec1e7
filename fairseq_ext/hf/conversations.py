"""Reading prompts, and the answers that some of them have, from JSON lines or plain text."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line, read_exact_lines

Message = dict[str, Any]

_SUFFIXES = {".jsonl", ".ndjson", ".json"}


@dataclass
class Conversation:
    place: str
    """The file and line, for messages."""
    prompt: str | list[Message]
    answer: Message | None = None
    tools: list[Any] | None = None

    @property
    def messages(self) -> list[Message]:
        """All that comes before the answer."""
        if isinstance(self.prompt, str):
            return [{"role": "user", "content": self.prompt}]
        return self.prompt

    @property
    def question(self) -> str:
        """The prompt as a reader is shown it."""
        if len(self.messages) == 1:
            return self.messages[0]["content"]
        return "\n".join(f"{m['role']}: {m.get('content') or ''}" for m in self.messages)

    def line(self) -> str:
        """The JSON line that `read_conversations` reads as this."""
        fields = {"prompt": self.prompt, "completion": self.answer and [self.answer]}
        given = {key: value for key, value in (fields | {"tools": self.tools}).items() if value}
        return json.dumps(given, ensure_ascii=False) + "\n"


def has_json_name(path: Path) -> bool:
    return bool(_SUFFIXES & {suffix.lower() for suffix in path.suffixes[-2:]})


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any] | str]]:
    """Each line's place, and its JSON object; or its text, if the file is not JSON lines.

    The file's name says which it is, or else its first line. Blank JSON lines are skipped.
    """
    is_json: bool | None = has_json_name(path) or None
    for number, line in enumerate(read_exact_lines(path), 1):
        place = f"{path}, line {number}"
        if is_json is None and line.strip():
            is_json = line.lstrip().startswith('{"')
        if not is_json:
            yield place, clean_line(line)
        elif line.strip():
            yield place, _parse(line, place)


def _parse(line: str, place: str) -> dict[str, Any]:
    advice = "write one whole JSON object on each line"
    try:
        record = json.loads(line, strict=False)
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: half of a \\u surrogate pair, which is no character") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not JSON ({getattr(error, 'msg', error)}); {advice}") from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: not an object in braces; {advice}")
    return record


def read_conversations(path: Path) -> list[Conversation]:
    """Plain text holds one prompt a line."""
    found = [
        Conversation(place, record) if isinstance(record, str) else conversation(record, place)
        for place, record in read_records(path)
        if record != ""
    ]
    if not found:
        raise InputError(f"{path} is empty")
    return found


def conversation(record: dict[str, Any], place: str) -> Conversation:
    """From `messages`, or from `prompt` and `completion`. A blank answer is none."""
    prompt, completion, tools = (record.get(key) for key in ("prompt", "completion", "tools"))
    if record.get("messages") is not None:
        if completion:
            raise InputError(f"{place}: has both 'messages' and 'completion'; keep one form")
        prompt = _messages(record["messages"], "messages", place)
        completion = [prompt.pop()] if prompt and prompt[-1]["role"] == "assistant" else None
    elif prompt is None:
        has = ", ".join(map(repr, record)) or "no keys"
        raise InputError(f"{place}: needs 'messages' or 'prompt', but has {has}")
    elif not isinstance(prompt, str):
        prompt = _messages(prompt, "prompt", place)
    if tools is not None and not isinstance(tools, list):
        raise InputError(f"{place}: 'tools' must be a list")
    answer = parse_answer(completion, place)
    found = Conversation(place, prompt, answer if answer and _says(answer) else None, tools)
    if not any(map(_says, found.messages)):
        raise InputError(f"{place}: the prompt is empty")
    return found


def parse_answer(completion: Any, place: str) -> Message | None:
    if completion is None:
        return None
    if isinstance(completion, str):
        return {"role": "assistant", "content": completion}
    messages = _messages(completion, "completion", place)
    if [message["role"] for message in messages] not in ([], ["assistant"]):
        raise InputError(f"{place}: 'completion' must be text, or one message of the assistant")
    return messages[0] if messages else None


def _says(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def _messages(given: Any, key: str, place: str) -> list[Message]:
    if not isinstance(given, list):
        kinds = "a list of messages" if key == "messages" else "text or a list of messages"
        raise InputError(f"{place}: '{key}' must be {kinds}")
    return [_message(one, f"{place}: message {n} of '{key}'") for n, one in enumerate(given, 1)]


def _message(given: Any, place: str) -> Message:
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        raise InputError(f"{place} needs a 'role' and a 'content'")
    if given["role"] not in ("system", "developer", "user", "assistant", "tool", "ipython"):
        raise InputError(
            f"{place} has the role {given['role']!r}; write system, user, assistant or tool"
        )
    content = given.get("content")
    if content is None and given["role"] == "assistant" and {"content", "tool_calls"} & {*given}:
        content = ""
    if isinstance(content, list):  # Parts, as some APIs have them.
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if not isinstance(content, str):
        raise InputError(f"{place} needs text as its 'content'")
    # Tables of messages fill absent keys with null, which a template would take for present.
    return {key: value for key, value in given.items() if value is not None} | {"content": content}
