"""One turn of a conversation: checking it, and reading what an answer says."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fairseq_ext.errors import InputError
from fairseq_ext.hf.records import parse_json
from fairseq_ext.repeats.loops import loop_start

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
_REASONING = ("reasoning_content", "reasoning", "thinking")


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def parse_messages(given: Any, key: str, place: str) -> list[Message]:
    if not isinstance(given, list):
        raise InputError(f"{place}: '{key}' must be text or a list of messages")
    return [_message(one, f"{place}: message {n} of '{key}'") for n, one in enumerate(given, 1)]


def _message(given: Any, place: str) -> Message:
    if isinstance(given, dict) and "role" not in given and {"from", "value"} <= {*given}:
        given = said(given["from"], given["value"])
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        raise InputError(f"{place} needs a 'role' and a 'content'")
    if not (role := _ROLES.get(given["role"].lower())):
        raise InputError(
            f"{place} has the role {given['role']!r}; write system, user, assistant or tool"
        )
    content = given.get("content")
    if (
        content is None
        and role == "assistant"
        and {"content", "tool_calls", *_REASONING} & {*given}
    ):
        content = ""
    if isinstance(content, list):  # Parts, as some APIs have them.
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if not isinstance(content, str):
        raise InputError(f"{place} needs text as its 'content'")
    calls = given.get("tool_calls")
    if given["role"] == "function_call":  # ShareGPT's way.
        calls, content = [{"type": "function", "function": c} for c in _listed(content, place)], ""
    calls = _listed(calls or [], place)
    if not all(isinstance(_function(call), dict) for call in calls):
        raise InputError(f"{place} needs a list of objects as its 'tool_calls'")
    # Tables of messages fill absent keys with null, which a template would take for present.
    present = {k: v for k, v in given.items() if v is not None and k != "tool_calls"}
    return present | said(role, content) | ({"tool_calls": calls} if calls else {})


def _listed(calls: Any, place: str) -> list[Any]:
    """One call may stand alone, and any may be JSON text."""
    calls = parse_json(calls, place) if isinstance(calls, str) else calls
    return calls if isinstance(calls, list) else [calls]


def _function(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, dict) else None


def arguments_of(message: Message) -> list[Any]:
    return [_function(call).get("arguments") for call in message.get("tool_calls", ())]


def with_arguments(message: Message, form: Callable[[Any], Any]) -> Message:
    """The message, with the arguments of each tool call `as_object` or `as_text`."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": changed(call["function"])}
        return call | {"arguments": form(call["arguments"])} if "arguments" in call else call

    calls = list(map(changed, message.get("tool_calls", ())))
    return message | {"tool_calls": calls} if calls else message


def as_object(arguments: Any) -> Any:
    """Text that is no JSON, as that of a call which was cut off, stays as it is."""
    with suppress(InputError):
        return parse_json(arguments or "{}", "") if isinstance(arguments, str) else arguments
    return arguments


def as_text(arguments: Any) -> str:
    found = as_object(arguments)
    return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)


def parts_of(message: Message) -> dict[str, str]:
    """What the message says, in the order in which a model writes it. No part is blank."""
    reasoning = next((message[key] for key in _REASONING if isinstance(message.get(key), str)), "")
    functions = map(_function, message.get("tool_calls", ()))
    calls = (f"{one.get('name')}({as_text(one.get('arguments', ''))})" for one in functions)
    parts = {"reasoning": reasoning, "content": message["content"]}
    parts["tool calls"] = "\n".join(calls)
    return {name: text for name, text in parts.items() if text.strip()}


def whole_text(message: Message | None) -> str:
    parts = parts_of(message) if message else {}
    if "reasoning" in parts:
        parts["reasoning"] = f"<think>\n{parts['reasoning']}\n</think>\n"
    return "\n".join(parts.values())


def first_loop(message: Message) -> tuple[str, int] | None:
    """The part in which the message starts to loop, and the character of that part."""
    starts = ((name, loop_start(text)) for name, text in parts_of(message).items())
    return next(((name, start) for name, start in starts if start is not None), None)
