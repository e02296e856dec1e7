"""Finding the answer in an API's response, however a log wraps it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fairseq_ext.chat_logs.apis.chunks import join_chunks, streaming_api
from fairseq_ext.chat_logs.apis.turns import is_item, join_turns, parse_messages
from fairseq_ext.chat_logs.fields import Fields, object_at, objects_at, parse_json, text_at
from fairseq_ext.chat_logs.messages import Message, make_turn, parts_of
from fairseq_ext.chat_logs.records import OPENS_EVENTS, event_data
from fairseq_ext.errors import InputError

_WRAPPERS = ("response", "body", "result", "chunks", "events", "stream", "output", "completion")
"""The keys under which a log may keep a response."""
_MAX_DEPTH = 4  # Wrappers within wrappers.
_CUT_OFF_REASONS = ("length", "max_tokens", "model_context_window_exceeded")
_UNFINISHED_STATUSES = ("incomplete", "in_progress", "failed", "cancelled")


class Response(NamedTuple):
    """What a model answered to one request."""

    answers: list[Message]
    ended: bool = True
    """Whether the first answer came to its own end."""
    id: str = ""
    """The id by which a later request may go on from it."""
    previous_id: str = ""
    continues_turn: bool = False
    """Whether it goes on with a last turn of the assistant in the request, as Anthropic's does."""


def find_response(record: Fields, place: str, depth: int = 0) -> Response | None:
    """Read the response that a record is or holds. Return None if it has none in a known form."""
    if record.get("object") == "response":
        return _read_output(record, place)
    response = _find_wrapped_response(record, place, depth)
    if response is None:
        response = _read_choices(record, place)
    if response is None:
        response = _read_message(record, place, is_wrapped=depth > 0)
    if response is None:
        response = _read_unlabelled_output(record, place)
    return response


def _find_wrapped_response(record: Fields, place: str, depth: int) -> Response | None:
    if depth >= _MAX_DEPTH:
        return None
    for key in _WRAPPERS:
        if not record.get(key):
            continue
        inner = _unwrap(record, key)
        if not inner:
            continue
        response = find_response(inner, place, depth + 1)
        if response is not None:
            return response
    return None


def _unwrap(record: Fields, key: str) -> Fields | None:
    """Return what is under a key as one object, if it could be a response."""
    value = record[key]
    if isinstance(value, str) and key in ("response", "body"):
        try:
            value = _parse_logged_text(value)
        except InputError:
            return None
    if isinstance(value, dict):
        return value
    if not isinstance(value, list):
        return None
    joined = join_chunks(value)
    if joined:
        return joined
    return {"output": value} if key == "response" else None


def _parse_logged_text(text: str) -> Fields | list[Any] | None:
    """Parse a response, or its chunks, that were logged as text.

    An answer that merely is JSON gives None.
    """
    if OPENS_EVENTS.match(text):
        return _parse_lines(event_data(line) for line in text.split("\n"))
    if not text.startswith("{"):
        return None
    first_line = text.partition("\n")[0].rstrip()
    if first_line.endswith("}") and streaming_api(parse_json(first_line, place="")):
        return _parse_lines(text.split("\n"))
    value = parse_json(text, place="")
    is_openai = value.get("object") in ("chat.completion", "response")
    is_anthropic = "stop_reason" in value
    if is_openai or is_anthropic or streaming_api(value):
        return value
    return None


def _parse_lines(lines: Iterable[str]) -> list[Any]:
    return [parse_json(line, place="") for line in lines if line.strip()]


def _read_choices(response: Fields, place: str) -> Response | None:
    """Read a response of OpenAI's Chat Completions or Completions."""
    choices = objects_at(response, "choices")
    if response.get("object") != "text_completion":
        choices = [one for one in choices if "message" in one or "finish_reason" in one]
    if not choices:
        return None
    messages = []
    for choice in choices:
        if choice.get("message"):
            messages.append(choice["message"])
        else:
            messages.append(make_turn("assistant", choice.get("text", "")))
    ended = choices[0].get("finish_reason") not in _CUT_OFF_REASONS
    return Response(parse_messages(messages, "choices", place), ended)


def _read_message(response: Fields, place: str, is_wrapped: bool) -> Response | None:
    """Read a response of Anthropic or Ollama, or a message that was logged without its response."""
    message = object_at(response, "message") or response
    if _is_ollama_generate(response, is_wrapped):
        message = make_turn("assistant", response["response"])
        message["thinking"] = text_at(response, "thinking") or None
        message["tool_calls"] = objects_at(response, "tool_calls")
    elif is_item(message) and not message["type"].endswith("_output"):
        return Response(parse_messages([message], "output", place))
    elif not _is_answer(message, is_wrapped):
        return None

    reason = message.get("stop_reason") or response.get("done_reason")
    ended = reason not in _CUT_OFF_REASONS and response.get("done") is not False
    is_anthropic = message.get("type") == "message"
    if is_anthropic:  # Its other keys are about the response, and no part of the turn.
        message = {"content": message.get("content")}
    turns = parse_messages([message | {"role": "assistant"}], "response", place)
    return Response([turns[-1]], ended, continues_turn=is_anthropic)


def _is_ollama_generate(response: Fields, is_wrapped: bool) -> bool:
    """Tell whether the text under `response` is Ollama's, and not a data set's plain answer."""
    if not isinstance(response.get("response"), str):
        return False
    return is_wrapped or "done" in response or "thinking" in response


def _is_answer(message: Fields, is_wrapped: bool) -> bool:
    """Tell whether an object is a message of the assistant. A wrapped one may lack its role."""
    content = message.get("content")
    if content and not isinstance(content, str | list):
        return False
    if "role" not in message:
        return is_wrapped and bool(content)
    if message["role"] != "assistant":
        return False
    return "content" in message or "tool_calls" in message


def _read_output(response: Fields, place: str) -> Response:
    """Read a response of OpenAI's Responses, all of whose items make one answer."""
    output = objects_at(response, "output")
    if any(is_item(entry) or "role" in entry for entry in output):
        messages = [entry for entry in output if entry]
    else:  # The parts of a message, without the message.
        messages = [{"role": "assistant", "content": output}]
    turns = parse_messages(messages, "output", place)
    written = [turn for turn in turns if turn["role"] == "assistant"]
    return Response(
        answers=[join_turns(written)] if written and output else [],
        ended=response.get("status") not in _UNFINISHED_STATUSES,
        id=text_at(response, "id"),
        previous_id=text_at(response, "previous_response_id"),
    )


def _read_unlabelled_output(record: Fields, place: str) -> Response | None:
    """Read an `output` that does not say that it is of OpenAI's Responses, if it has any text."""
    if not objects_at(record, "output"):
        return None
    response = _read_output(record, place)
    has_text = any(parts_of(answer) for answer in response.answers)
    return response if has_text else None
