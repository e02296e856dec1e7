"""Finding the answer in an API's response, however a log wraps it."""

from contextlib import suppress
from typing import Any, NamedTuple

from fairseq_ext.chat_logs.apis.chunks import join_chunks, streaming_api
from fairseq_ext.chat_logs.apis.fields import Fields, object_at, objects_at, text_at
from fairseq_ext.chat_logs.apis.items import is_item
from fairseq_ext.chat_logs.messages import Message, join_turns, parse_messages, parts_of, said
from fairseq_ext.chat_logs.records import OPENS_EVENTS, event_data, parse_json
from fairseq_ext.errors import InputError

_WRAPPERS = ("response", "body", "result", "chunks", "events", "stream", "output", "completion")
_DEEPEST = 4  # Wrappers within wrappers.
_CUT = ("length", "max_tokens", "model_context_window_exceeded")
_UNFINISHED = ("incomplete", "in_progress", "failed", "cancelled")


class Response(NamedTuple):
    answers: list[Message]
    ended: bool = True
    """Whether the first answer came to its own end."""
    id: str = ""
    """That by which a later request may go on from it."""
    previous_id: str = ""
    continues_turn: bool = False
    """Whether it goes on with a last turn of the assistant in the request, as Anthropic's does."""


def find_response(record: Fields, place: str, depth: int = 0) -> Response | None:
    """Read the response that a record is or holds. Return None if it has none in a known form."""
    if record.get("object") == "response":
        return _read_output(record, place)
    if depth < _DEEPEST:
        for key in filter(record.get, _WRAPPERS):
            inner = _as_response(record, key)
            if inner and (found := find_response(inner, place, depth + 1)):
                return found
    if found := _read_choices(record, place) or _read_message(record, place, depth > 0):
        return found
    if not objects_at(record, "output"):
        return None
    found = _read_output(record, place)
    return found if any(map(parts_of, found.answers)) else None


def _as_response(record: Fields, key: str) -> Fields | None:
    """Return what is under a key as one object, if it could be a response."""
    value = record.get(key)
    if isinstance(value, str) and key in ("response", "body"):
        value = _decoded(value)
    if isinstance(value, dict):
        return value
    if not isinstance(value, list):
        return None
    if joined := join_chunks(value):
        return joined
    return {"output": value} if key == "response" else None


def _decoded(text: str) -> Any:
    """Parse a response that was logged as text. An answer that merely is JSON gives None."""
    with suppress(InputError):
        if OPENS_EVENTS.match(text):
            lines = map(event_data, text.split("\n"))
            return [parse_json(line, "") for line in lines if line.strip()]
        if not text.startswith("{"):
            return None
        first_line = text.partition("\n")[0].rstrip()
        if first_line.endswith("}") and streaming_api(parse_json(first_line, "")):
            return [parse_json(line, "") for line in text.split("\n") if line.strip()]
        value = parse_json(text, "")
        is_openai = value.get("object") in ("chat.completion", "response")
        if is_openai or "stop_reason" in value or streaming_api(value):
            return value
    return None


def _read_choices(response: Fields, place: str) -> Response | None:
    """Read a response of OpenAI's Chat Completions or Completions."""
    choices = objects_at(response, "choices")
    if response.get("object") != "text_completion":
        choices = [one for one in choices if "message" in one or "finish_reason" in one]
    if not choices:
        return None
    turns = [one.get("message") or said("assistant", one.get("text", "")) for one in choices]
    ended = choices[0].get("finish_reason") not in _CUT
    return Response(parse_messages(turns, "choices", place), ended)


def _read_message(response: Fields, place: str, is_wrapped: bool) -> Response | None:
    """Read a response of Anthropic or Ollama, or a message that was logged without its response."""
    message = object_at(response, "message") or response
    generated = response.get("response")
    if isinstance(generated, str) and (is_wrapped or "done" in response or "thinking" in response):
        message = said("assistant", generated)
        message["thinking"] = text_at(response, "thinking") or None
        message["tool_calls"] = objects_at(response, "tool_calls")
    elif is_item(message) and not message["type"].endswith("_output"):
        return Response(parse_messages([message], "output", place))
    elif message.get("role") == "assistant" or (is_wrapped and "role" not in message):
        if not message.get("content") and "role" not in message:
            return None
        if not isinstance(message.get("content") or "", str | list):
            return None
        if "content" not in message and "tool_calls" not in message:
            return None
    else:
        return None

    reason = message.get("stop_reason") or response.get("done_reason")
    ended = reason not in _CUT and response.get("done") is not False
    is_anthropic = message.get("type") == "message"
    if is_anthropic:  # Its other keys are about the response, and no part of the turn.
        message = {"content": message.get("content")}
    turns = parse_messages([message | {"role": "assistant"}], "response", place)
    return Response(turns[-1:], ended, continues_turn=is_anthropic)


def _read_output(response: Fields, place: str) -> Response:
    """Read a response of OpenAI's Responses, all of whose items make one answer."""
    output = objects_at(response, "output")
    if any(is_item(one) or "role" in one for one in output):
        turns = parse_messages([one for one in output if one], "output", place)
    else:  # The parts of a message, without the message.
        turns = parse_messages([{"role": "assistant", "content": output}], "output", place)
    written = [turn for turn in turns if turn["role"] == "assistant"]
    return Response(
        answers=[join_turns(written)] if written and output else [],
        ended=response.get("status") not in _UNFINISHED,
        id=text_at(response, "id"),
        previous_id=text_at(response, "previous_response_id"),
    )
