"""The items of OpenAI's Responses API, in which reasoning, calls and results stand apart."""

from typing import Any

from fairseq_ext.chat_logs.apis.fields import Fields, objects_at, text_at
from fairseq_ext.chat_logs.apis.tools import custom_call, tool_call, tool_result

# Where the calls of the built-in tools keep what the model wrote.
_ARGUMENTS = ("arguments", "action", "actions", "operation", "code", "queries")


def is_item(given: Any) -> bool:
    """Tell whether a value is an item of reasoning, a tool call or a tool's result."""
    if not isinstance(given, dict) or "role" in given:
        return False
    kind = text_at(given, "type")
    if kind == "reasoning":
        return "summary" in given or "content" in given
    return kind.endswith(("_call", "_call_output"))


def is_typed(given: Any) -> bool:
    """Tell whether a value is an item of any type, known or not, other than a message."""
    if not isinstance(given, dict) or text_at(given, "type") in ("", "message"):
        return False
    if "role" in given:
        return "tools" in given and "content" not in given
    return "from" not in given


def item_message(item: Fields) -> Fields:
    """Convert an item to a message. What no text model knows becomes a part of the item's type."""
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

    unknown = [{"type": kind}]
    if item.get("role") == "developer":
        return {"role": "developer", "content": unknown}
    if kind.endswith("_output"):
        return tool_result(unknown, call_id)
    message: Fields = {"role": "assistant", "content": unknown}
    for key in _ARGUMENTS:
        if item.get(key):
            message["tool_calls"] = [tool_call(text_at(item, "name") or kind, item[key], call_id)]
            break
    return message
