"""One turn of a conversation: checking it, and reading what an answer says."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fairseq_ext.chat_logs.apis.fields import object_at, objects_at, text_at, without_nulls
from fairseq_ext.chat_logs.apis.items import is_item, is_typed, item_message
from fairseq_ext.chat_logs.apis.parts import Parts, sort_parts
from fairseq_ext.chat_logs.apis.tools import custom_call
from fairseq_ext.chat_logs.records import parse_json
from fairseq_ext.errors import InputError
from fairseq_ext.repeats.loops import find_loops, loop_start

Message = dict[str, Any]
"""A turn as chat templates take it. Its `not_text`, if any, names the parts that it has lost."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
EQUAL_CALLS = 8  # So many in one turn are a loop.

_MOST_SPACING = 20  # Characters.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
_INSTEAD_OF_CONTENT = {
    "content",
    "tool_calls",
    "function_call",
    "refusal",
    "audio",
    *REASONING_KEYS,
}


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def parse_messages(given: Any, key: str, place: str) -> list[Message]:
    """Check a list of messages in any API's form, and convert it to turns."""
    if not isinstance(given, list):
        raise InputError(f"{place}: '{key}' must be text or a list of messages")
    groups: list[list[Message]] = []
    follows_item = False
    for number, one in enumerate(given, 1):
        typed = is_typed(one)
        message = item_message(one) if typed else one
        for turn in _turns(message, f"{place}: message {number} of '{key}'"):
            # An item is only a piece of the assistant's turn.
            is_piece = (typed or follows_item) and turn["role"] == "assistant"
            if is_piece and groups and groups[-1][0]["role"] == "assistant":
                groups[-1].append(turn)
            else:
                groups.append([turn])
        follows_item = typed and is_item(one)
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
    return _turn("assistant", parts)


def _turn(role: str, parts: Parts) -> Message:
    turn = said(role, "".join(parts.texts))
    if any(parts.thoughts):
        turn["reasoning_content"] = "\n\n".join(filter(None, parts.thoughts))
    if parts.calls:
        turn["tool_calls"] = parts.calls
    if parts.not_text:
        turn["not_text"] = parts.not_text
    return turn


def _turns(given: Any, place: str) -> list[Message]:
    """Convert one message. Each tool result among its parts becomes a turn before it."""
    if isinstance(given, dict) and "role" not in given and {"from", "value"} <= {*given}:
        given = said(given["from"], given["value"])
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        raise InputError(f"{place} needs a 'role' and a 'content'")
    if not (role := _ROLES.get(given["role"].lower())):
        raise InputError(
            f"{place} has the role {given['role']!r}; write system, user, assistant or tool"
        )
    parts = _content(given, role, place)
    if given["role"] == "function_call":  # ShareGPT's way.
        functions = _listed("".join(parts.texts), place)
        parts = Parts(calls=[{"type": "function", "function": one} for one in functions])
    else:
        parts.calls += _listed_calls(given, place)
    if not all(isinstance(_function(call), dict) for call in parts.calls):
        raise InputError(f"{place} needs a list of objects as its 'tool_calls'")

    results = [turn for result in parts.results for turn in _turns(result, place)]
    turn = _turn(role, parts)
    if results and turn == said(role, ""):
        return results
    others = without_nulls(given)
    for key in ("tool_calls", "function_call", "not_text"):
        others.pop(key, None)
    if "tool_name" in others:  # Ollama's.
        others.setdefault("name", others["tool_name"])
    return [*results, others | turn]


def _content(given: Message, role: str, place: str) -> Parts:
    content = given.get("content")
    if content is None and role == "assistant" and _INSTEAD_OF_CONTENT & {*given}:
        content = text_at(given, "refusal")
    elif content is None and role == "tool" and "content" in given:
        content = ""
    if isinstance(content, str):
        parts = Parts(texts=[content])
    elif isinstance(content, list):
        parts = sort_parts(content)
    else:
        raise InputError(f"{place} needs text as its 'content'")
    if object_at(given, "audio") and not content:
        parts.not_text.append("audio")
    return parts


def _listed_calls(given: Message, place: str) -> list[Any]:
    """Return the calls that stand beside a message's content."""
    calls = []
    for call in _listed(given.get("tool_calls") or [], place):
        if isinstance(call, dict) and (custom := object_at(call, "custom")):
            calls.append(custom_call(custom, call.get("id")))
        else:
            calls.append(call)
    if not calls and (function := object_at(given, "function_call")):
        calls.append({"type": "function", "function": function})
    return calls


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


def reasoning_of(message: Message) -> str:
    """Return the message's reasoning, under whichever key it has it."""
    for key in REASONING_KEYS:
        if text := text_at(message, key):
            return text
    details = [text_at(one, "text") for one in objects_at(message, "reasoning_details")]
    blocks = [text_at(one, "thinking") for one in objects_at(message, "thinking_blocks")]
    return "".join(details) or "".join(blocks)


def call_keys(message: Message) -> list[str]:
    """Spell each tool call so that equal ones are equal, whatever their ids, spacing and order."""
    keys = []
    for function in map(_function, message.get("tool_calls", ())):
        arguments = as_object(function.get("arguments"))
        keys.append(json.dumps([function.get("name"), arguments], sort_keys=True))
    return keys


def _call_texts(message: Message) -> list[str]:
    """Spell each tool call with its arguments as the model wrote them, white space and all."""
    texts = []
    for function in map(_function, message.get("tool_calls", ())):
        arguments = function.get("arguments", "")
        written = as_text(arguments)
        # Escapes such as \\u00e9 would hide the words, unless there is spacing to be lost.
        if isinstance(arguments, str) and _count_spacing(arguments) > _count_spacing(written):
            written = arguments
        texts.append(f"{function.get('name')}({written})")
    return texts


def _count_spacing(text: str) -> int:
    return sum(map(text.count, " \t\r\n"))


def parts_of(message: Message) -> dict[str, str]:
    """Return what the message says, in the order in which a model writes it.

    A blank part is left out, unless it is so long that it is no mere spacing.
    """
    parts = {
        "reasoning": reasoning_of(message),
        "content": message["content"],
        "tool calls": "\n".join(_call_texts(message)),
    }
    return {name: text for name, text in parts.items() if not _is_blank(text)}


def _is_blank(text: str) -> bool:
    return len(text) <= _MOST_SPACING and not text.strip()


def is_silent(message: Message) -> bool:
    """Tell whether a message holds nothing but white space."""
    has_words = message["content"].strip() or reasoning_of(message).strip()
    return not has_words and not message.get("tool_calls")


def whole_text(message: Message | None) -> str:
    parts = parts_of(message) if message else {}
    if "reasoning" in parts:
        parts["reasoning"] = f"<think>\n{parts['reasoning']}\n</think>\n"
    return "\n".join(parts.values())


def first_loop(message: Message) -> tuple[str, int] | None:
    """Return the part in which the message starts to loop, and the character of that part."""
    for name, text in parts_of(message).items():
        start = _calls_loop_start(message) if name == "tool calls" else loop_start(text)
        if start is not None:
            return name, start
    return None


def _calls_loop_start(message: Message) -> int | None:
    """Find a call that is made again and again, or a loop within the arguments of one.

    Each call is read alone, since different calls may be much alike. Its arguments must go round,
    since those of an edit rightly hold one passage twice.
    """
    keys = call_keys(message)
    counts = Counter(keys)
    seen = set()
    offset = 0
    for key, text in zip(keys, _call_texts(message), strict=True):
        if key in seen and counts[key] >= EQUAL_CALLS:
            return offset
        if loop := next(iter(find_loops(text, cycles_only=True)), None):
            return offset + loop.start
        seen.add(key)
        offset += len(text) + 1
    return None
