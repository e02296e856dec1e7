"""From the forms in which people keep prompts and answers to one form."""

from typing import Any, NamedTuple

from fairseq_ext.errors import InputError
from fairseq_ext.hf.messages import Message, parse_messages, said
from fairseq_ext.hf.records import ANSWER_KEYS, PROMPT_KEYS, TURNS_KEYS, parse_json

Fields = dict[str, Any]


class Exchange(NamedTuple):
    """What one record holds. The results of a batch have no prompt, and its requests no answers."""

    prompt: str | list[Message] | None
    answers: list[Message]
    """Several, if the request asked for several choices."""
    ended: bool
    """Whether the first answer came to its own end."""
    tools: list[Any] | None
    template_kwargs: Fields
    custom_id: str | None


def read_exchange(record: Fields, place: str) -> Exchange:
    request = _unwrapped(_unwrapped(record, "request"), "body")
    prompt, (answers, ended) = _prompt(request, place), _answers(record, place)
    if isinstance(prompt, list) and _given(request, TURNS_KEYS):
        if record.get("completion"):
            raise InputError(f"{place}: has both 'messages' and 'completion'; keep one form")
        if prompt and prompt[-1]["role"] == "assistant" and not _choices(record):
            answers = [prompt.pop()]
    if not isinstance(ended := record.get("ended", ended), bool):
        raise InputError(f"{place}: 'ended' must be true or false")
    tools = _nested(request, "tools", list, place)
    kwargs = _nested(_unwrapped(request, "extra_body"), "chat_template_kwargs", dict, place)
    if prompt is not None:
        prompt = _with_background(prompt, request, place)
    return Exchange(prompt, answers, ended, tools, kwargs or {}, record.get("custom_id"))


def _unwrapped(fields: Fields, key: str) -> Fields:
    return fields | fields[key] if isinstance(fields.get(key), dict) else fields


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


def _prompt(fields: Fields, place: str) -> str | list[Message] | None:
    keys = _given(fields, TURNS_KEYS[:1] if _given(fields, ("prompt",)) else TURNS_KEYS)
    if key := _only(keys, fields, "messages", place):
        return parse_messages(_nested(fields, key, list, place) or [], key, place)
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
    system = fields.get("system") or fields.get("instructions")
    if isinstance(system, str) and not any(turn["role"] == "system" for turn in turns):
        before.append(said("system", system))
    for pair in (_nested(fields, "history", list, place) or ()) if "instruction" in fields else ():
        if not (isinstance(pair, list) and [*map(type, pair)] == [str, str]):
            raise InputError(f"{place}: 'history' must hold pairs of a prompt and its answer")
        before += map(said, ("user", "assistant"), pair)
    return before + turns if before else prompt


def _choices(record: Fields) -> list[Fields]:
    """Those of an OpenAI response."""
    found = _unwrapped(_unwrapped(record, "response"), "body").get("choices")
    choices = (one for one in found if isinstance(one, dict)) if isinstance(found, list) else ()
    return [one for one in choices if "message" in one or "finish_reason" in one]


def _answers(record: Fields, place: str) -> tuple[list[Message], bool]:
    if choices := _choices(record):
        turns = [one.get("message") or said("assistant", one.get("text", "")) for one in choices]
        return parse_messages(turns, "choices", place), choices[0].get("finish_reason") != "length"
    others = [key for key in ANSWER_KEYS[1:] if isinstance(record.get(key), str)]
    keys = _given(record, ANSWER_KEYS[:1]) or [key for key in others if record[key]] or others
    if not (key := _only(keys, record, "completion", place)):
        return [], True
    if isinstance(record[key], str):
        return [said("assistant", record[key])], True
    turns = parse_messages(record[key], key, place)
    if [turn["role"] for turn in turns] not in ([], ["assistant"]):
        raise InputError(f"{place}: 'completion' must be text, or one message of the assistant")
    return turns, True
