"""Sorting the parts of a message's content, which Anthropic calls blocks."""

from dataclasses import dataclass, field
from typing import Any

from fairseq_ext.chat_logs.apis.fields import Fields, object_at, text_at
from fairseq_ext.chat_logs.apis.tools import tool_call, tool_result

_THOUGHTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
_HOSTED_CALLS = ("server_tool_use", "mcp_tool_use")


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


def sort_parts(given: list[Any]) -> Parts:
    """Sort parts by their kind. One of an unknown type is noted, and is no error."""
    parts = Parts()
    for part in given:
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
    if kind in _THOUGHTS:
        parts.thoughts.append(_thought(part))
    elif kind == "tool_use" or kind in _HOSTED_CALLS:
        parts.calls.append(tool_call(text_at(part, "name"), part.get("input"), part.get("id")))
        if kind in _HOSTED_CALLS:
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


def _thought(part: Fields) -> str:
    if isinstance(part.get("thinking"), list):
        return "".join(sort_parts(part["thinking"]).texts)
    return text_at(part, "thinking") or text_at(part, "text") or text_at(part, "reasoning")
