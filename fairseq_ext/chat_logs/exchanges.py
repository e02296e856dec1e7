"""From the forms in which people keep prompts and answers to one form, the `Exchange`."""

from typing import Any, NamedTuple

from fairseq_ext.chat_logs.apis.responses import Response, find_response
from fairseq_ext.chat_logs.apis.tools import function_tools
from fairseq_ext.chat_logs.apis.turns import is_item, parse_messages, sort_parts
from fairseq_ext.chat_logs.fields import (
    Fields,
    given_keys,
    object_at,
    objects_at,
    parse_json,
    text_at,
)
from fairseq_ext.chat_logs.messages import SYSTEM_ROLES, Message, as_turns, make_turn, reasoning_of
from fairseq_ext.chat_logs.records import ANSWER_KEYS, KNOWN_KEYS, PROMPT_KEYS, TURNS_KEYS
from fairseq_ext.errors import InputError

_SESSION_KEYS = ("session_id", "sessionId", "conversation_id", "thread_id")

_Prompt = str | list[Message]


class Exchange(NamedTuple):
    """What one record holds. The results of a batch have no prompt, and its requests no answers."""

    prompt: _Prompt | None
    """The prompt without the `instructions`."""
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
    """The id by which a later request may go on from this one, if the server keeps the turns."""
    previous_id: str
    session: str
    """The name that the log gives the conversation, if any."""

    @property
    def own_turns(self) -> list[Message]:
        """The prompt as turns, without the `instructions`."""
        return [] if self.prompt is None else as_turns(self.prompt)

    @property
    def turns(self) -> list[Message]:
        """All that comes before the answer."""
        turns = self.own_turns
        if not self.instructions or not turns:
            return turns
        first, *rest = turns
        if first["role"] not in SYSTEM_ROLES:
            return [make_turn("system", self.instructions), *turns]
        # Many templates take only one system prompt.
        system_prompt = self.instructions
        if first["content"] != self.instructions:
            system_prompt += f"\n\n{first['content']}"
        return [make_turn("system", system_prompt), *rest]


def read_exchange(record: Fields, place: str) -> Exchange:
    """Find the prompt and the answers of a record in any of the forms."""
    request = _flatten_request(record, place)
    prompt, response = _read_prompt_and_response(record, request, place)
    ended = record.get("ended", response.ended)
    if not isinstance(ended, bool):
        raise InputError(f"{place}: 'ended' must be true or false")
    if prompt is not None:
        prompt = _with_earlier_turns(prompt, request, place)

    tools = _json_at(request, "tools", list, place)
    template_kwargs = _json_at(_lift(request, "extra_body"), "chat_template_kwargs", dict, place)
    instructions = "" if request.get("system") else _system_text(request.get("instructions"))
    conversation_id = _stored_conversation_id(request)
    previous_id = text_at(request, "previous_response_id") or response.previous_id
    return Exchange(
        prompt=prompt,
        answers=response.answers,
        ended=ended,
        tools=function_tools(tools) or None,
        template_kwargs=template_kwargs,
        custom_id=record.get("custom_id"),
        instructions=instructions,
        not_text=_name_what_is_not_text(prompt, request),
        id=conversation_id or response.id,
        previous_id=conversation_id or previous_id,
        session=_session_name(request),
    )


def _flatten_request(record: Fields, place: str) -> Fields:
    """Return the record with the keys of its request, wherever it keeps that, as its own."""
    if text_at(record, "request").startswith('{"'):
        record = record | {"request": _json_at(record, "request", dict, place)}
    request = _lift(record, "request")
    request = _lift(request, "body")
    for key in ("params", "input"):
        if "messages" in object_at(request, key):
            request = _lift(request, key)
    return request


def _lift(fields: Fields, key: str) -> Fields:
    """Return the fields together with those of the object under a key, which win."""
    return fields | object_at(fields, key)


def _json_at(fields: Fields, key: str, kind: type, place: str) -> Any:
    """Return the list or the object under a key, or else an empty one.

    A table's cell holds it as JSON text, and so do some JSON files.
    """
    value = fields.get(key)
    if isinstance(value, str):
        text = value.strip()
        value = parse_json(text, f"{place}: '{key}'") if text else None
    if value is None:
        return kind()
    if not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise InputError(f"{place}: '{key}' must be {wanted}")
    return value


def _choose_key(keys: list[str], fields: Fields, our_key: str, place: str) -> str:
    """Return the first of several keys for one thing, if there is no doubt about it.

    Our own key, which comes first, wins. Of two others that differ, either could be meant.
    """
    first, *others = keys
    if first == our_key:
        return first
    for other in others:
        if fields[other] != fields[first]:
            raise InputError(
                f"{place}: has both '{first}' and '{other}'; rename the one that you mean to "
                f"'{our_key}'"
            )
    return first


def _stored_conversation_id(request: Fields) -> str:
    """Return the id of the conversation that a request to OpenAI's Responses adds to."""
    name = text_at(object_at(request, "conversation"), "id") or text_at(request, "conversation")
    return name if name.startswith("conv_") else ""


def _names_stored_prompt(request: Fields) -> bool:
    """Tell whether the `prompt` is only the id of one that the server keeps."""
    return "id" in object_at(request, "prompt")


def _session_name(request: Fields) -> str:
    keys = given_keys(request, _SESSION_KEYS)
    return str(request[keys[0]]) if keys else ""


def _read_prompt_and_response(
    record: Fields, request: Fields, place: str
) -> tuple[_Prompt | None, Response]:
    response = find_response(record, place)
    lone_message = _lone_message(request)
    if lone_message is not None:
        if response is not None:
            return None, response
        return parse_messages([lone_message], "message", place), Response(answers=[])

    prompt = _read_prompt(request, place)
    if response is not None:
        return _join_prefill(prompt, response)
    if isinstance(prompt, list) and _turns_keys(request):
        return _split_transcript(prompt, record, place)
    return prompt, Response(_read_plain_answers(record, place))


def _lone_message(request: Fields) -> Fields | None:
    """Return the one turn that the record is, if the log has a turn on each line."""
    message = object_at(request, "message") or request
    if is_item(message):
        return message
    is_turn = "role" in message and "content" in message and message["role"] != "assistant"
    if is_turn and not given_keys(request, KNOWN_KEYS):
        return message
    return None


def _ends_with_assistant(turns: list[Message]) -> bool:
    return bool(turns) and turns[-1]["role"] == "assistant"


def _join_prefill(prompt: _Prompt | None, response: Response) -> tuple[_Prompt | None, Response]:
    """Move the start of an answer from the request to the response that goes on with it."""
    if not (response.continues_turn and isinstance(prompt, list) and _ends_with_assistant(prompt)):
        return prompt, response
    *earlier, prefill = prompt
    if not prefill["content"] or prefill.get("tool_calls"):
        return prompt, response
    answer = response.answers[0]
    if answer["content"] != prefill["content"]:  # Or else the log has added it to the request.
        answer = answer | {"content": prefill["content"] + answer["content"]}
    return earlier, response._replace(answers=[answer])


def _split_transcript(
    turns: list[Message], record: Fields, place: str
) -> tuple[list[Message], Response]:
    """Part turns without an API's response into a prompt and its answer.

    A last turn of the assistant is the answer, unless the record has another `response`, in
    whatever form.
    """
    if record.get("completion"):
        raise InputError(f"{place}: has both 'messages' and 'completion'; keep one form")
    plain_answers = _read_plain_answers(record, place)
    if _ends_with_assistant(turns):
        *earlier, last = turns
        other_response = record.get("response")
        if not other_response or other_response == last["content"]:
            return earlier, Response([last])
    return turns, Response(plain_answers)


def _turns_keys(request: Fields) -> list[str]:
    """Return the keys under which a request has a list of turns."""
    keys = given_keys(request, TURNS_KEYS)
    if _stored_conversation_id(request):
        keys.remove("conversation")
    return keys


def _read_prompt(request: Fields, place: str) -> _Prompt | None:
    """Return a request's turns, or else its single prompt, or None if it has neither."""
    if request.get("prompt") is None:
        turns_keys = _turns_keys(request)
    else:  # Of the keys for turns, only our own wins over `prompt`.
        turns_keys = given_keys(request, ["messages"])
    if turns_keys:
        key = _choose_key(turns_keys, request, "messages", place)
        return parse_messages(_json_at(request, key, list, place), key, place)

    if _names_stored_prompt(request):
        request = request | {"prompt": request.get("input") or ""}
    prompt_keys = given_keys(request, PROMPT_KEYS)
    if not prompt_keys:
        return None
    if "input" in prompt_keys and len(prompt_keys) > 1:  # It is only what the prompt is about.
        prompt_keys.remove("input")
    key = _choose_key(prompt_keys, request, "prompt", place)
    prompt = request[key]
    if not isinstance(prompt, str):
        return parse_messages(prompt, key, place)
    if key in ("prompt", "input"):
        return prompt
    return _with_context(prompt, request, place)


def _with_context(instruction: str, request: Fields, place: str) -> str:
    """Add what an instruction is about, which Alpaca and Dolly keep apart from it."""
    paragraphs = [instruction]
    for key in given_keys(request, ("input", "context")):
        context = request[key]
        if not isinstance(context, str):
            raise InputError(f"{place}: '{key}' must be text")
        if context.strip():
            paragraphs.append(context)
    return "\n\n".join(paragraphs)


def _with_earlier_turns(prompt: _Prompt, request: Fields, place: str) -> _Prompt:
    """Add the system prompt and the earlier turns, where those have keys of their own."""
    turns = as_turns(prompt)
    earlier = []
    system_prompt = _system_text(request.get("system"))
    has_system_turn = bool(turns) and turns[0]["role"] == "system"
    if system_prompt and not has_system_turn:
        earlier.append(make_turn("system", system_prompt))
    if "instruction" in request:
        earlier += _read_history(request, place)
    return earlier + turns if earlier else prompt


def _read_history(request: Fields, place: str) -> list[Message]:
    """Return the turns of an Alpaca record's `history`."""
    turns = []
    for pair in _json_at(request, "history", list, place):
        is_pair = isinstance(pair, list) and len(pair) == 2
        if not is_pair or not all(isinstance(text, str) for text in pair):
            raise InputError(f"{place}: 'history' must hold pairs of a prompt and its answer")
        question, answer = pair
        turns.append(make_turn("user", question))
        turns.append(make_turn("assistant", answer))
    return turns


def _system_text(system: Any) -> str:
    """Return a system prompt that is text or a list of parts."""
    if isinstance(system, list):
        return "\n\n".join(sort_parts(system).texts)
    return system if isinstance(system, str) else ""


def _answer_keys(record: Fields) -> list[str]:
    """Return the keys that may hold a plain answer. Only our own may hold other than text."""
    if record.get("completion") is not None:
        return ["completion"]
    text_keys = [key for key in ANSWER_KEYS if isinstance(record.get(key), str)]
    filled_keys = [key for key in text_keys if record[key]]
    return filled_keys or text_keys


def _read_plain_answers(record: Fields, place: str) -> list[Message]:
    """Return the answer that stands under a key of its own, as in a data set."""
    keys = _answer_keys(record)
    if not keys:
        return []
    key = _choose_key(keys, record, "completion", place)
    if isinstance(record[key], str):
        answer = make_turn("assistant", record[key])
        reasoning = reasoning_of(record)
        if reasoning:
            answer["reasoning_content"] = reasoning
        return [answer]
    turns = parse_messages(record[key], key, place)
    roles = [turn["role"] for turn in turns]
    if roles and roles != ["assistant"]:
        raise InputError(f"{place}: 'completion' must be text, or one message of the assistant")
    return turns


def _name_what_is_not_text(prompt: _Prompt | None, request: Fields) -> tuple[str, ...]:
    """Name all in a request that a chat template cannot pass to a text model, each kind once."""
    kinds: list[str] = []
    if isinstance(prompt, list):
        for turn in prompt:
            kinds += turn.get("not_text", ())
    messages = objects_at(request, "messages")
    if request.get("images") or any(message.get("images") for message in messages):
        kinds.append("image")
    if _names_stored_prompt(request):
        kinds.append("a prompt that the server keeps")
    if "model" in request:  # These are Ollama's, and may mean anything elsewhere.
        if request.get("raw") is True or text_at(request, "suffix"):
            kinds.append("text that is not for a chat template")
        context = object_at(request, "request").get("context")
        if context and isinstance(context, list):
            kinds.append("earlier turns as tokens")
    return tuple(dict.fromkeys(kinds))
