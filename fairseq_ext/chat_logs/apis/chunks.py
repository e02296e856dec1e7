"""Putting the chunks of one streamed response together again, also if it was broken off."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from fairseq_ext.chat_logs.apis.tools import tool_call
from fairseq_ext.chat_logs.fields import (
    Fields,
    first_text_at,
    join_texts,
    object_at,
    objects_at,
    text_at,
)

CHAT = "OpenAI's Chat Completions"
RESPONSES = "OpenAI's Responses"
ANTHROPIC = "Anthropic's Messages"
OLLAMA = "Ollama"

_ANTHROPIC_EVENTS = (
    "message_start",
    "message_delta",
    "message_stop",
    "content_block_start",
    "content_block_delta",
    "content_block_stop",
    "ping",
)
_CHAT_TEXTS = ("content", "reasoning_content", "reasoning", "refusal")


def streaming_api(chunk: Any) -> str | None:
    """Name the API of which a value could be a chunk."""
    if not isinstance(chunk, dict):
        return None
    kind = text_at(chunk, "type")
    if kind in _ANTHROPIC_EVENTS:
        return ANTHROPIC
    if kind.startswith("response."):
        return RESPONSES
    if _is_chat_chunk(chunk):
        return CHAT
    has_answer = object_at(chunk, "message") or isinstance(chunk.get("response"), str)
    if has_answer and isinstance(chunk.get("done"), bool):
        return OLLAMA
    return None


def _is_chat_chunk(chunk: Fields) -> bool:
    if chunk.get("object") in ("chat.completion.chunk", "text_completion"):
        return True
    choices = objects_at(chunk, "choices")
    return any("delta" in choice and not choice.get("message") for choice in choices)


def join_chunks(values: list[Any]) -> Fields | None:
    """Return the response that the chunks among the values spell out, or None if there are none.

    The first chunk decides the API, and those of any other are passed over.
    """
    chunks_by_api = defaultdict(list)
    for value in values:
        api = streaming_api(value)
        if api is not None:
            chunks_by_api[api].append(value)
    if not chunks_by_api:
        return None
    joiners = {
        CHAT: _join_chat,
        RESPONSES: _join_responses,
        ANTHROPIC: _join_anthropic,
        OLLAMA: _join_ollama,
    }
    first_api = next(iter(chunks_by_api))
    return joiners[first_api](chunks_by_api[first_api])


def _group_by(fragments: Iterable[Fields], key: str) -> list[list[Fields]]:
    """Gather the fragments that have the same index under a key."""
    groups = defaultdict(list)
    for fragment in fragments:
        groups[str(fragment.get(key))].append(fragment)
    return list(groups.values())


def _join_lists(fragments: Iterable[Fields], key: str) -> list[Fields]:
    """Join the lists of objects that the fragments have under a key."""
    objects = []
    for fragment in fragments:
        objects += objects_at(fragment, key)
    return objects


def _first_text(fragments: Iterable[Fields], key: str) -> str:
    """Return the first text that any of the fragments has under a key, or else an empty one."""
    for fragment in fragments:
        text = text_at(fragment, key)
        if text:
            return text
    return ""


def _join_chat(chunks: list[Fields]) -> Fields:
    choices = _group_by(_join_lists(chunks, "choices"), "index")
    return {"choices": [_join_choice(fragments) for fragments in choices]}


def _join_choice(fragments: list[Fields]) -> Fields:
    deltas = [object_at(fragment, "delta") for fragment in fragments]
    message: Fields = {"role": "assistant", "content": join_texts(fragments, "text")}
    for key in _CHAT_TEXTS:
        text = join_texts(deltas, key)
        if text:
            message[key] = text
    reasoning = join_texts(_join_lists(deltas, "reasoning_details"), "text")
    if reasoning:
        message.setdefault("reasoning", reasoning)
    parts = _join_lists(deltas, "content")
    if parts:
        message["content"] = [*parts, message["content"]]

    call_fragments = _join_lists(deltas, "tool_calls")
    for delta in deltas:
        function = object_at(delta, "function_call")
        if function:
            call_fragments.append({"function": function})
    message["tool_calls"] = [_join_call(call) for call in _group_by_call(call_fragments)]

    # A stream that gives no reason was broken off.
    finish_reason = _first_text(fragments, "finish_reason") or "length"
    return {"message": message, "finish_reason": finish_reason}


def _group_by_call(fragments: list[Fields]) -> list[list[Fields]]:
    """Gather the fragments of each tool call. Some servers tell calls apart only by their ids."""
    calls = []
    for first, *rest in _group_by(fragments, "index"):
        call = [first]
        for fragment in rest:
            is_named = object_at(fragment, "function").get("name")
            has_new_id = fragment.get("id") and fragment["id"] != call[0].get("id")
            if is_named and has_new_id:
                calls.append(call)
                call = []
            call.append(fragment)
        calls.append(call)
    return calls


def _join_call(fragments: list[Fields]) -> Fields:
    functions = [object_at(fragment, "function") for fragment in fragments]
    name = _first_text(functions, "name")
    arguments = join_texts(functions, "arguments")
    return tool_call(name, arguments, fragments[0].get("id"))


def _join_ollama(chunks: list[Fields]) -> Fields:
    fragments = [object_at(chunk, "message") or chunk for chunk in chunks]
    message = {
        "role": "assistant",
        "content": join_texts(fragments, "content") + join_texts(fragments, "response"),
        "thinking": join_texts(fragments, "thinking") or None,
        "tool_calls": _join_lists(fragments, "tool_calls"),
    }
    last = chunks[-1]
    return {"message": message, "done": last["done"], "done_reason": last.get("done_reason")}


def _join_anthropic(events: list[Fields]) -> Fields:
    stop_reason = "max_tokens"  # A stream that gives no reason was broken off.
    for event in events:
        delta = object_at(event, "delta")
        if text_at(delta, "stop_reason"):
            stop_reason = delta["stop_reason"]
    block_events = [event for event in events if event["type"].startswith("content_block")]
    blocks = [_join_block(group) for group in _group_by(block_events, "index")]
    return {"type": "message", "role": "assistant", "content": blocks, "stop_reason": stop_reason}


def _join_block(events: list[Fields]) -> Fields:
    block = dict(object_at(events[0], "content_block"))
    deltas = [object_at(event, "delta") for event in events]
    for key in ("text", "thinking"):
        text = join_texts(deltas, key)
        if text:
            block[key] = text_at(block, key) + text
            block.setdefault("type", key)
    arguments = join_texts(deltas, "partial_json")
    if arguments:
        block["input"] = arguments
        block.setdefault("type", "tool_use")
    return block


def _join_responses(events: list[Fields]) -> Fields:
    """Return the last response that an event holds, with its items rebuilt if it lacks them."""
    response: Fields = {}
    for event in events:
        if object_at(event, "response"):
            response = event["response"]
    if response.get("output"):
        return response
    item_events = [event for event in events if "item" in event or "delta" in event]
    items = [_join_item(group) for group in _group_by(item_events, "output_index")]
    return {"object": "response", "status": "incomplete", **response, "output": items}


def _join_item(events: list[Fields]) -> Fields:
    item: Fields = {}
    deltas_by_kind = defaultdict(list)
    for event in events:
        if event["type"] == "response.output_item.done":
            return object_at(event, "item")
        if object_at(event, "item"):
            item = event["item"]
        kind = event["type"].removeprefix("response.").removesuffix(".delta")
        deltas_by_kind[kind].append(event)
    texts = {kind: join_texts(deltas, "delta") for kind, deltas in deltas_by_kind.items()}

    content = first_text_at(texts, ("output_text", "refusal"))
    if content:
        return {"type": "message", "role": "assistant", "content": content}
    reasoning = first_text_at(texts, ("reasoning_text", "reasoning_summary_text"))
    if reasoning:
        return {"type": "reasoning", "content": [{"text": reasoning}]}
    custom_input = texts.get("custom_tool_call_input")
    if custom_input:
        return {"type": "custom_tool_call", **item, "input": custom_input}
    arguments = "".join(texts.values())
    if arguments:
        return {"type": "function_call", **item, "arguments": arguments}
    return item
