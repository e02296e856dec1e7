"""Putting the chunks of one streamed response together again, also if it was broken off."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from fairseq_ext.chat_logs.apis.fields import Fields, object_at, objects_at, text_at
from fairseq_ext.chat_logs.apis.tools import tool_call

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
    if chunk.get("object") in ("chat.completion.chunk", "text_completion"):
        return CHAT
    if any("delta" in one and not one.get("message") for one in objects_at(chunk, "choices")):
        return CHAT
    has_answer = object_at(chunk, "message") or isinstance(chunk.get("response"), str)
    if has_answer and isinstance(chunk.get("done"), bool):
        return OLLAMA
    return None


def join_chunks(chunks: list[Any]) -> Fields | None:
    """Return the response that the chunks spell out, or None if they are no chunks."""
    api = next(filter(None, map(streaming_api, chunks)), None)
    if api is None:
        return None
    joiners = {
        CHAT: _join_chat,
        RESPONSES: _join_responses,
        ANTHROPIC: _join_anthropic,
        OLLAMA: _join_ollama,
    }
    return joiners[api]([chunk for chunk in chunks if streaming_api(chunk) == api])


def _joined(pieces: Iterable[Fields], key: str) -> str:
    return "".join(text_at(piece, key) for piece in pieces)


def _grouped(pieces: Iterable[Fields], key: str) -> list[list[Fields]]:
    """Gather the pieces that have the same index under a key."""
    groups = defaultdict(list)
    for piece in pieces:
        groups[str(piece.get(key))].append(piece)
    return list(groups.values())


def _join_chat(chunks: list[Fields]) -> Fields:
    pieces = (choice for chunk in chunks for choice in objects_at(chunk, "choices"))
    return {"choices": [_join_choice(group) for group in _grouped(pieces, "index")]}


def _join_choice(pieces: list[Fields]) -> Fields:
    deltas = [object_at(piece, "delta") for piece in pieces]
    message: Fields = {"role": "assistant", "content": _joined(pieces, "text")}
    for key in _CHAT_TEXTS:
        if text := _joined(deltas, key):
            message[key] = text
    details = [one for delta in deltas for one in objects_at(delta, "reasoning_details")]
    if text := _joined(details, "text"):
        message.setdefault("reasoning", text)
    if parts := [part for delta in deltas for part in objects_at(delta, "content")]:
        message["content"] = [*parts, message["content"]]

    call_pieces = [call for delta in deltas for call in objects_at(delta, "tool_calls")]
    for delta in deltas:
        if function := object_at(delta, "function_call"):
            call_pieces.append({"function": function})
    message["tool_calls"] = _join_calls(call_pieces)

    reasons = (text_at(piece, "finish_reason") for piece in pieces)
    return {"message": message, "finish_reason": next(filter(None, reasons), "length")}


def _join_calls(pieces: list[Fields]) -> list[Fields]:
    """Join the pieces of tool calls. Some servers give all calls one index, but not one id."""
    calls: list[list[Fields]] = []
    for group in _grouped(pieces, "index"):
        calls.append([group[0]])
        for piece in group[1:]:
            is_named = object_at(piece, "function").get("name")
            if is_named and piece.get("id") and piece["id"] != calls[-1][0].get("id"):
                calls.append([])
            calls[-1].append(piece)
    joined = []
    for call in calls:
        functions = [object_at(piece, "function") for piece in call]
        name = next(filter(None, (text_at(one, "name") for one in functions)), "")
        joined.append(tool_call(name, _joined(functions, "arguments"), call[0].get("id")))
    return joined


def _join_ollama(chunks: list[Fields]) -> Fields:
    pieces = [object_at(chunk, "message") or chunk for chunk in chunks]
    message = {
        "role": "assistant",
        "content": _joined(pieces, "content") + _joined(pieces, "response"),
        "thinking": _joined(pieces, "thinking") or None,
        "tool_calls": [call for piece in pieces for call in objects_at(piece, "tool_calls")],
    }
    last = chunks[-1]
    return {"message": message, "done": last["done"], "done_reason": last.get("done_reason")}


def _join_anthropic(events: list[Fields]) -> Fields:
    stop_reason = "max_tokens"
    for event in events:
        stop_reason = text_at(object_at(event, "delta"), "stop_reason") or stop_reason
    of_blocks = (event for event in events if event["type"].startswith("content_block"))
    blocks = [_join_block(group) for group in _grouped(of_blocks, "index")]
    return {"type": "message", "role": "assistant", "content": blocks, "stop_reason": stop_reason}


def _join_block(events: list[Fields]) -> Fields:
    block = dict(object_at(events[0], "content_block"))
    deltas = [object_at(event, "delta") for event in events]
    for key in ("text", "thinking"):
        if text := _joined(deltas, key):
            block[key] = text_at(block, key) + text
            block.setdefault("type", key)
    if arguments := _joined(deltas, "partial_json"):
        block["input"] = arguments
        block.setdefault("type", "tool_use")
    return block


def _join_responses(events: list[Fields]) -> Fields:
    response: Fields = {}
    for event in events:
        response = object_at(event, "response") or response
    if response.get("output"):
        return response
    of_items = (event for event in events if "item" in event or "delta" in event)
    items = [_join_item(group) for group in _grouped(of_items, "output_index")]
    return {"object": "response", "status": "incomplete"} | response | {"output": items}


def _join_item(events: list[Fields]) -> Fields:
    item: Fields = {}
    deltas = defaultdict(list)
    for event in events:
        if event["type"] == "response.output_item.done":
            return object_at(event, "item")
        item = object_at(event, "item") or item
        deltas[event["type"].removeprefix("response.").removesuffix(".delta")].append(event)
    texts = {kind: _joined(pieces, "delta") for kind, pieces in deltas.items()}

    if text := texts.get("output_text") or texts.get("refusal"):
        return {"type": "message", "role": "assistant", "content": text}
    if text := texts.get("reasoning_text") or texts.get("reasoning_summary_text"):
        return {"type": "reasoning", "content": [{"text": text}]}
    if text := texts.get("custom_tool_call_input"):
        return {"type": "custom_tool_call"} | item | {"input": text}
    if text := "".join(texts.values()):
        return {"type": "function_call"} | item | {"arguments": text}
    return item
