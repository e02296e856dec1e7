"""One turn of a conversation, and what it says: its reasoning, its content and its tool calls."""

import json
from collections.abc import Callable
from typing import Any

from fairseq_ext.chat_logs.fields import Fields, first_text_at, join_texts, objects_at, parse_json
from fairseq_ext.errors import InputError

Message = dict[str, Any]
"""A turn as chat templates take it. Its `not_text`, if any, names the parts that it has lost."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
SYSTEM_ROLES = ("system", "developer")

_MOST_SPACING = 20  # Characters.


def make_turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def as_turns(prompt: str | list[Message]) -> list[Message]:
    """Return a prompt as turns. One that is plain text is a turn of the user."""
    if isinstance(prompt, str):
        return [make_turn("user", prompt)]
    return prompt


def reasoning_of(message: Message) -> str:
    """Return the message's reasoning, under whichever key it has it."""
    reasoning = first_text_at(message, REASONING_KEYS)
    if not reasoning:
        reasoning = join_texts(objects_at(message, "reasoning_details"), "text")
    if not reasoning:
        reasoning = join_texts(objects_at(message, "thinking_blocks"), "thinking")
    return reasoning


def parts_of(message: Message) -> dict[str, str]:
    """Return what the message says, in the order in which a model writes it.

    A blank part is left out, unless it is so long that it is no mere spacing.
    """
    parts = {
        "reasoning": reasoning_of(message),
        "content": message["content"],
        "tool calls": "\n".join(call_texts(message)),
    }
    return {name: text for name, text in parts.items() if not _is_spacing(text)}


def _is_spacing(text: str) -> bool:
    return len(text) <= _MOST_SPACING and not text.strip()


def is_silent(message: Message) -> bool:
    """Tell whether a message holds nothing but white space."""
    if message["content"].strip() or reasoning_of(message).strip():
        return False
    return not message.get("tool_calls")


def whole_text(message: Message | None) -> str:
    """Return all that a message says as one text, with its reasoning between `think` tags."""
    if not message:
        return ""
    parts = parts_of(message)
    if "reasoning" in parts:
        parts["reasoning"] = f"<think>\n{parts['reasoning']}\n</think>\n"
    return "\n".join(parts.values())


def called_functions(message: Message) -> list[Fields]:
    """Return the object that holds the `name` and `arguments` of each tool call."""
    return [call.get("function", call) for call in message.get("tool_calls", ())]


def call_keys(message: Message) -> list[str]:
    """Spell each tool call so that equal ones are equal, whatever their ids, spacing and order."""
    keys = []
    for function in called_functions(message):
        arguments = arguments_as_object(function.get("arguments"))
        keys.append(json.dumps([function.get("name"), arguments], sort_keys=True))
    return keys


def call_texts(message: Message) -> list[str]:
    """Spell each tool call with its arguments as the model wrote them, white space and all."""
    texts = []
    for function in called_functions(message):
        arguments = function.get("arguments", "")
        written = arguments_as_text(arguments)
        # Escapes such as \\u00e9 would hide the words, unless there is spacing to be lost.
        if isinstance(arguments, str) and _count_spacing(arguments) > _count_spacing(written):
            written = arguments
        texts.append(f"{function.get('name')}({written})")
    return texts


def _count_spacing(text: str) -> int:
    return sum(text.count(space) for space in " \t\r\n")


def arguments_as_object(arguments: Any) -> Any:
    """Parse a tool call's arguments, if they are JSON text.

    Other text, as that of a call which was cut off, stays as it is.
    """
    if not isinstance(arguments, str):
        return arguments
    if not arguments:
        return {}
    try:
        return parse_json(arguments, place="")
    except InputError:
        return arguments


def arguments_as_text(arguments: Any) -> str:
    """Write a tool call's arguments as JSON text, without needless escapes."""
    parsed = arguments_as_object(arguments)
    if isinstance(parsed, str):
        return parsed
    return json.dumps(parsed, ensure_ascii=False)


def convert_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    """Return the message with `convert` applied to the arguments of each tool call."""
    calls = [_convert_call(call, convert) for call in message.get("tool_calls", ())]
    if not calls:
        return message
    return message | {"tool_calls": calls}


def _convert_call(call: Fields, convert: Callable[[Any], Any]) -> Fields:
    if "function" in call:
        return call | {"function": _convert_call(call["function"], convert)}
    if "arguments" in call:
        return call | {"arguments": convert(call["arguments"])}
    return call
