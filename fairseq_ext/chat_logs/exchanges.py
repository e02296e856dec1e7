"""From the forms in which people keep prompts and answers to one form."""

from typing import Any, NamedTuple

from fairseq_ext.chat_logs.apis.fields import Fields, object_at, objects_at, text_at
from fairseq_ext.chat_logs.apis.items import is_item
from fairseq_ext.chat_logs.apis.parts import sort_parts
from fairseq_ext.chat_logs.apis.responses import Response, find_response
from fairseq_ext.chat_logs.apis.tools import function_tools
from fairseq_ext.chat_logs.messages import Message, parse_messages, reasoning_of, said
from fairseq_ext.chat_logs.records import ANSWER_KEYS, PROMPT_KEYS, TURNS_KEYS, parse_json
from fairseq_ext.errors import InputError

_SESSION_KEYS = ("session_id", "sessionId", "conversation_id", "thread_id")


class Exchange(NamedTuple):
    """What one record holds. The results of a batch have no prompt, and its requests no answers."""

    prompt: str | list[Message] | None
    """Without the `instructions`."""
    answers: list[Message]
    """Several, if the request asked for several choices."""
    ended: bool
    """Whether the first answer came to its own end."""
    tools: list[Any] | None
    template_kwargs: Fields
    custom_id: str | None
    instructions: str
    """A system prompt that holds for this request alone."""
    not_text: tuple[str, ...]
    """What the prompt holds that a text model cannot be given."""
    id: str
    """That by which a later request may go on from this one, if the server keeps the turns."""
    previous_id: str
    session: str
    """The name that the log gives the conversation, if any."""

    @property
    def own_turns(self) -> list[Message]:
        """The prompt as turns, without the `instructions`."""
        if isinstance(self.prompt, str):
            return [said("user", self.prompt)]
        return self.prompt or []

    @property
    def turns(self) -> list[Message]:
        """All that comes before the answer. Many templates take only one system prompt."""
        turns = self.own_turns
        if not self.instructions or not turns:
            return turns
        if turns[0]["role"] not in ("system", "developer"):
            return [said("system", self.instructions), *turns]
        texts = dict.fromkeys([self.instructions, turns[0]["content"]])
        return [said("system", "\n\n".join(texts)), *turns[1:]]


def read_exchange(record: Fields, place: str) -> Exchange:
    """Find the prompt and the answers of a record in any of the forms."""
    request = _request(record, place)
    conversation = _stored_conversation(request)
    prompt, response = _prompt_and_response(record, request, place)
    ended = record.get("ended", response.ended)
    if not isinstance(ended, bool):
        raise InputError(f"{place}: 'ended' must be true or false")
    if prompt is not None:
        prompt = _with_background(prompt, request, place)
    tools = _nested(request, "tools", list, place)
    kwargs = _nested(_unwrapped(request, "extra_body"), "chat_template_kwargs", dict, place)
    sessions = (str(request[key]) for key in _given(request, _SESSION_KEYS))
    previous_id = text_at(request, "previous_response_id") or response.previous_id
    return Exchange(
        prompt=prompt,
        answers=response.answers,
        ended=ended,
        tools=function_tools(tools or []) or None,
        template_kwargs=kwargs or {},
        custom_id=record.get("custom_id"),
        instructions="" if request.get("system") else _system_text(request.get("instructions")),
        not_text=_not_text(prompt, request),
        id=conversation or response.id,
        previous_id=conversation or previous_id,
        session=next(sessions, ""),
    )


def _request(record: Fields, place: str) -> Fields:
    """Return the record with the keys of its request, wherever it keeps that, as its own."""
    if text_at(record, "request").startswith('{"'):
        record = record | {"request": _nested(record, "request", dict, place)}
    request = _unwrapped(_unwrapped(record, "request"), "body")
    for key in ("params", "input"):
        if "messages" in object_at(request, key):
            request = _unwrapped(request, key)
    return request


def _unwrapped(fields: Fields, key: str) -> Fields:
    return fields | object_at(fields, key)


def _stored_conversation(request: Fields) -> str:
    """Return the id of the conversation that a request to OpenAI's Responses adds to."""
    name = text_at(object_at(request, "conversation"), "id") or text_at(request, "conversation")
    return name if name.startswith("conv_") else ""


def _prompt_and_response(
    record: Fields, request: Fields, place: str
) -> tuple[str | list[Message] | None, Response]:
    response = find_response(record, place)
    if lone := _lone_message(request):
        if response:
            return None, response
        return parse_messages([lone], "message", place), Response([])
    prompt = _prompt(request, place)
    earlier: list[Message] = []
    last = None
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        *earlier, last = prompt

    has_turns = isinstance(prompt, list) and bool(_turns_keys(request))
    if has_turns and record.get("completion") and not response:
        raise InputError(f"{place}: has both 'messages' and 'completion'; keep one form")
    if response is None:
        response = Response(_plain_answers(record, place))
        if has_turns and last and not _has_other_response(record, last):
            return earlier, Response([last])
    elif last and last["content"] and response.continues_turn and not last.get("tool_calls"):
        answer = response.answers[0]
        if answer["content"] != last["content"]:  # Or else the log has added it to the request.
            answer = answer | {"content": last["content"] + answer["content"]}
        return earlier, response._replace(answers=[answer])
    return prompt, response


def _lone_message(request: Fields) -> Fields | None:
    """Return the one turn that the record is, if the log has a turn on each line."""
    message = object_at(request, "message") or request
    if is_item(message):
        return message
    is_turn = "role" in message and "content" in message and message["role"] != "assistant"
    if is_turn and not _given(request, PROMPT_KEYS + TURNS_KEYS + ANSWER_KEYS):
        return message
    return None


def _has_other_response(record: Fields, last: Message) -> bool:
    """Tell whether the record has a `response` beside the last turn, in whatever form."""
    response = record.get("response")
    return bool(response) and response != last["content"]


def _not_text(prompt: str | list[Message] | None, request: Fields) -> tuple[str, ...]:
    """Name all in a request that a chat template cannot pass to a text model."""
    found = []
    if isinstance(prompt, list):
        found += [kind for turn in prompt for kind in turn.get("not_text", ())]
    if any(one.get("images") for one in [request, *objects_at(request, "messages")]):
        found.append("image")
    if "id" in object_at(request, "prompt"):
        found.append("a prompt that the server keeps")
    if "model" in request:  # These are Ollama's, and may mean anything elsewhere.
        if request.get("raw") is True or text_at(request, "suffix"):
            found.append("text that is not for a chat template")
        context = object_at(request, "request").get("context")
        if context and isinstance(context, list):
            found.append("earlier turns as tokens")
    return tuple(dict.fromkeys(found))


def _given(fields: Fields, keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if fields.get(key) is not None]


def _nested(fields: Fields, key: str, kind: type, place: str) -> Any:
    """A table's cell holds it as JSON text, and so do some JSON files."""
    value = fields.get(key)
    if isinstance(value, str):
        value = parse_json(value.strip() or "null", f"{place}: '{key}'")
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{place}: '{key}' must be {'a list' if kind is list else 'an object'}")
    return value


def _only(keys: list[str], fields: Fields, ours: str, place: str) -> str | None:
    """Our own key wins. Of two others that differ, either could be the one that is meant."""
    if ours not in keys and (others := [key for key in keys if fields[key] != fields[keys[0]]]):
        raise InputError(
            f"{place}: has both '{keys[0]}' and '{others[0]}'; rename the one that you mean to "
            f"'{ours}'"
        )
    return next(iter(keys), None)


def _turns_keys(fields: Fields) -> list[str]:
    keys = _given(fields, TURNS_KEYS)
    if _stored_conversation(fields):
        keys.remove("conversation")
    return keys


def _prompt(fields: Fields, place: str) -> str | list[Message] | None:
    keys = _given(fields, TURNS_KEYS[:1]) if _given(fields, ("prompt",)) else _turns_keys(fields)
    if key := _only(keys, fields, "messages", place):
        return parse_messages(_nested(fields, key, list, place) or [], key, place)
    if "id" in object_at(fields, "prompt"):  # It names a prompt that the server keeps.
        fields = fields | {"prompt": fields.get("input") or ""}
    keys = _given(fields, PROMPT_KEYS[:-1]) or _given(fields, PROMPT_KEYS[-1:])
    if not (key := _only(keys, fields, "prompt", place)):
        return None
    if not isinstance(text := fields[key], str):
        return parse_messages(text, key, place)
    # Alpaca and Dolly keep what an instruction is about apart from it.
    more = _given(fields, ("input", "context")) if key not in ("prompt", "input") else []
    if wrong := [name for name in more if not isinstance(fields[name], str)]:
        raise InputError(f"{place}: '{wrong[0]}' must be text")
    return "\n\n".join([text, *(fields[name] for name in more if fields[name].strip())])


def _with_background(
    prompt: str | list[Message], fields: Fields, place: str
) -> str | list[Message]:
    """With the system prompt and the earlier turns, where those have keys of their own."""
    turns = [said("user", prompt)] if isinstance(prompt, str) else prompt
    before: list[Message] = []
    system = _system_text(fields.get("system"))
    if system and not (turns and turns[0]["role"] == "system"):
        before.append(said("system", system))
    for pair in (_nested(fields, "history", list, place) or ()) if "instruction" in fields else ():
        if not (isinstance(pair, list) and [*map(type, pair)] == [str, str]):
            raise InputError(f"{place}: 'history' must hold pairs of a prompt and its answer")
        before += map(said, ("user", "assistant"), pair)
    return before + turns if before else prompt


def _system_text(given: Any) -> str:
    """Return a system prompt that is text or a list of parts."""
    if isinstance(given, list):
        return "\n\n".join(sort_parts(given).texts)
    return given if isinstance(given, str) else ""


def _plain_answers(record: Fields, place: str) -> list[Message]:
    """Return the answer that stands under a key of its own, as in a data set."""
    others = [key for key in ANSWER_KEYS[1:] if isinstance(record.get(key), str)]
    keys = _given(record, ANSWER_KEYS[:1]) or [key for key in others if record[key]] or others
    if not (key := _only(keys, record, "completion", place)):
        return []
    if isinstance(record[key], str):
        answer = said("assistant", record[key])
        if reasoning := reasoning_of(record):
            answer["reasoning_content"] = reasoning
        return [answer]
    turns = parse_messages(record[key], key, place)
    if [turn["role"] for turn in turns] not in ([], ["assistant"]):
        raise InputError(f"{place}: 'completion' must be text, or one message of the assistant")
    return turns
