"""Checking the messages of any API, and converting them to the turns that chat templates take.

A message's content may be a list of *parts*, which Anthropic calls blocks. In OpenAI's Responses
API, reasoning, calls and results stand apart from the messages, as *items*.
"""

from dataclasses import dataclass, field
from typing import Any

from fairseq_ext.chat_logs.apis.tools import custom_call, tool_call, tool_result
from fairseq_ext.chat_logs.fields import (
    Fields,
    first_text_at,
    object_at,
    objects_at,
    parse_json,
    text_at,
    without_nulls,
)
from fairseq_ext.chat_logs.messages import REASONING_KEYS, Message, make_turn, reasoning_of
from fairseq_ext.errors import InputError

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "ipython",
}
"""From a role's name in a log to its name in a chat template."""
_ASSISTANT_KEYS = ("content", "tool_calls", "function_call", "refusal", "audio", *REASONING_KEYS)
"""A message of the assistant that has any of these needs no text as its content."""
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
_HOSTED_CALL_PARTS = ("server_tool_use", "mcp_tool_use")
_BUILT_IN_ARGUMENT_KEYS = ("arguments", "action", "actions", "operation", "code", "queries")
"""Where the calls of the built-in tools keep what the model wrote."""


@dataclass
class Parts:
    """What a list of parts holds, by kind."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Fields] = field(default_factory=list)
    results: list[Fields] = field(default_factory=list)
    """A message for each tool result."""
    not_text: list[str] = field(default_factory=list)
    """The type of each part that a text model could neither read nor write."""

    def as_turn(self, role: str) -> Message:
        """Make a turn of all but the tool results."""
        turn = make_turn(role, "".join(self.texts))
        thoughts = [thought for thought in self.thoughts if thought]
        if thoughts:
            turn["reasoning_content"] = "\n\n".join(thoughts)
        if self.calls:
            turn["tool_calls"] = self.calls
        if self.not_text:
            turn["not_text"] = self.not_text
        return turn


def parse_messages(messages: Any, key: str, place: str) -> list[Message]:
    """Check a list of messages in any API's form, and convert it to turns.

    Args:
        key: that under which the record holds the list, for errors.
    """
    if not isinstance(messages, list):
        raise InputError(f"{place}: '{key}' must be text or a list of messages")
    groups: list[list[Message]] = []  # Each becomes one turn.
    follows_item = False
    for number, entry in enumerate(messages, 1):
        is_any_item = _is_item_of_any_type(entry)
        message = _item_as_message(entry) if is_any_item else entry
        # An item is only a fragment of the assistant's turn, and so is the message after it.
        is_fragment = is_any_item or follows_item
        for turn in _parse_message(message, f"{place}: message {number} of '{key}'"):
            follows_assistant = bool(groups) and groups[-1][0]["role"] == "assistant"
            if is_fragment and follows_assistant and turn["role"] == "assistant":
                groups[-1].append(turn)
            else:
                groups.append([turn])
        follows_item = is_any_item and is_item(entry)
    return [join_turns(group) for group in groups]


def join_turns(turns: list[Message]) -> Message:
    """Make one turn of the assistant out of several."""
    if len(turns) == 1:
        return turns[0]
    contents = [turn["content"] for turn in turns if turn["content"]]
    parts = Parts(texts=["\n\n".join(contents)])
    for turn in turns:
        parts.thoughts.append(reasoning_of(turn))
        parts.calls += turn.get("tool_calls", ())
        parts.not_text += turn.get("not_text", ())
    return parts.as_turn("assistant")


def _parse_message(message: Any, place: str) -> list[Message]:
    """Convert one message. Each tool result among its parts becomes a turn before it."""
    if _is_in_sharegpt_form(message):
        message = make_turn(message["from"], message["value"])
    role = _parse_role(message, place)
    parts = _parse_content(message, role, place)
    if message["role"] == "function_call":  # ShareGPT has the calls as JSON text in the content.
        functions = _as_call_list("".join(parts.texts), place)
        parts = Parts(calls=[{"type": "function", "function": one} for one in functions])
    else:
        parts.calls += _calls_beside_content(message, place)
    if not all(_is_call(call) for call in parts.calls):
        raise InputError(f"{place} needs a list of objects as its 'tool_calls'")

    results = []
    for result in parts.results:
        results += _parse_message(result, place)
    turn = parts.as_turn(role)
    is_empty = turn == make_turn(role, "")
    if results and is_empty:
        return results
    return [*results, _other_fields(message) | turn]


def _is_in_sharegpt_form(message: Any) -> bool:
    if not isinstance(message, dict) or "role" in message:
        return False
    return "from" in message and "value" in message


def _parse_role(message: Any, place: str) -> str:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"{place} needs a 'role' and a 'content'")
    role = _ROLES.get(message["role"].lower())
    if role is None:
        raise InputError(
            f"{place} has the role {message['role']!r}; write system, user, assistant or tool"
        )
    return role


def _parse_content(message: Fields, role: str, place: str) -> Parts:
    content = message.get("content")
    if content is None:
        if role == "assistant" and any(key in message for key in _ASSISTANT_KEYS):
            content = text_at(message, "refusal")
        elif role == "tool" and "content" in message:
            content = ""

    if isinstance(content, str):
        parts = Parts(texts=[content])
    elif isinstance(content, list):
        parts = sort_parts(content)
    else:
        raise InputError(f"{place} needs text as its 'content'")
    if object_at(message, "audio") and not content:
        parts.not_text.append("audio")
    return parts


def _other_fields(message: Fields) -> Fields:
    """Return the fields of a message that go to the template as they came."""
    fields = without_nulls(message)
    for key in ("tool_calls", "function_call", "not_text"):
        fields.pop(key, None)
    if "tool_name" in fields:  # Ollama's.
        fields.setdefault("name", fields["tool_name"])
    return fields


def _calls_beside_content(message: Fields, place: str) -> list[Any]:
    """Return a message's `tool_calls`, or else its older `function_call`."""
    calls = []
    for call in _as_call_list(message.get("tool_calls") or [], place):
        if isinstance(call, dict) and object_at(call, "custom"):
            calls.append(custom_call(call["custom"], call.get("id")))
        else:
            calls.append(call)
    function = object_at(message, "function_call")
    if function and not calls:
        calls.append({"type": "function", "function": function})
    return calls


def _as_call_list(calls: Any, place: str) -> list[Any]:
    """Return tool calls as a list, though one may stand alone, and any may be JSON text."""
    if isinstance(calls, str):
        calls = parse_json(calls, place)
    return calls if isinstance(calls, list) else [calls]


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function", call), dict)


def sort_parts(content: list[Any]) -> Parts:
    """Sort a content's parts by their kind. One of an unknown type is noted, and is no error."""
    parts = Parts()
    for part in content:
        if isinstance(part, str):
            parts.texts.append(part)
        elif isinstance(part, dict):
            _add_part(parts, part)
        else:
            parts.not_text.append("unknown")
    return parts


def _add_part(parts: Parts, part: Fields) -> None:
    kind = text_at(part, "type")
    source = object_at(part, "source")
    if kind in _THOUGHT_PARTS:
        parts.thoughts.append(_thought_text(part))
    elif kind == "tool_use" or kind in _HOSTED_CALL_PARTS:
        parts.calls.append(tool_call(text_at(part, "name"), part.get("input"), part.get("id")))
        if kind in _HOSTED_CALL_PARTS:
            parts.not_text.append(kind)
    elif kind == "tool_result":
        parts.results.append(tool_result(part.get("content"), part.get("tool_use_id")))
    elif kind == "refusal":
        parts.texts.append(text_at(part, "refusal"))
    elif kind == "document" and source.get("type") == "text":
        parts.texts.append(f"\n\n{text_at(source, 'data')}\n\n")
    elif isinstance(part.get("text"), str):
        parts.texts.append(part["text"])
    elif kind != "redacted_thinking":  # It is encrypted, and the answer stands without it.
        parts.not_text.append(kind or "unknown")


def _thought_text(part: Fields) -> str:
    if isinstance(part.get("thinking"), list):
        return "".join(sort_parts(part["thinking"]).texts)
    return first_text_at(part, ("thinking", "text", "reasoning"))


def is_item(value: Any) -> bool:
    """Tell whether a value is an item of reasoning, a tool call or a tool's result."""
    if not isinstance(value, dict) or "role" in value:
        return False
    kind = text_at(value, "type")
    if kind == "reasoning":
        return "summary" in value or "content" in value
    return kind.endswith(("_call", "_call_output"))


def _is_item_of_any_type(value: Any) -> bool:
    """Tell whether a value is an item of any type, known or not, other than a message."""
    if not isinstance(value, dict) or text_at(value, "type") in ("", "message"):
        return False
    if "role" in value:
        return "tools" in value and "content" not in value
    return "from" not in value


def _item_as_message(item: Fields) -> Fields:
    kind = text_at(item, "type")
    call_id = item.get("call_id")
    if kind == "reasoning":
        thoughts = objects_at(item, "content") or objects_at(item, "summary")
        parts = [{"type": "thinking", "thinking": text_at(one, "text")} for one in thoughts]
        return {"role": "assistant", "content": parts}
    if kind == "function_call":
        call = tool_call(text_at(item, "name"), item.get("arguments"), call_id)
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "custom_tool_call":
        return {"role": "assistant", "tool_calls": [custom_call(item, call_id)]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return tool_result(item.get("output"), call_id)
    return _unknown_item_as_message(item)


def _unknown_item_as_message(item: Fields) -> Fields:
    """Convert an item that no text model knows to a message with one part of the item's type."""
    kind = text_at(item, "type")
    call_id = item.get("call_id")
    content = [{"type": kind}]
    if item.get("role") == "developer":
        return {"role": "developer", "content": content}
    if kind.endswith("_output"):
        return tool_result(content, call_id)
    message: Fields = {"role": "assistant", "content": content}
    for key in _BUILT_IN_ARGUMENT_KEYS:
        if item.get(key):
            name = text_at(item, "name") or kind
            message["tool_calls"] = [tool_call(name, item[key], call_id)]
            break
    return message
