"""Parsing JSON, and reading its values, of which any may be absent, null or of another type."""

import json
from collections.abc import Iterable
from typing import Any

from fairseq_ext.errors import InputError

Fields = dict[str, Any]
"""A JSON object."""


def parse_json(text: str, place: str, advice: str = "correct it") -> Any:
    """Parse JSON text, or raise an `InputError` that names the `place` and gives the `advice`."""
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{place}: not JSON ({cause}); {advice}") from None
    check_surrogates(value, place)
    return value


def check_surrogates(value: Any, place: str) -> None:
    """Refuse a JSON value that could not be written as UTF-8."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: half of a \\u surrogate pair, which is no character") from None


def object_at(fields: Fields, key: str) -> Fields:
    """Return the object under a key, or else an empty one."""
    value = fields.get(key)
    return value if isinstance(value, dict) else {}


def objects_at(fields: Fields, key: str) -> list[Fields]:
    """Return the objects in the list under a key."""
    value = fields.get(key)
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def text_at(fields: Fields, key: str) -> str:
    """Return the text under a key, or else an empty one."""
    value = fields.get(key)
    return value if isinstance(value, str) else ""


def first_text_at(fields: Fields, keys: Iterable[str]) -> str:
    """Return the text under the first of the keys that has any, or else an empty one."""
    for key in keys:
        text = text_at(fields, key)
        if text:
            return text
    return ""


def join_texts(objects: Iterable[Fields], key: str) -> str:
    """Join the texts that the objects have under a key."""
    return "".join(text_at(fields, key) for fields in objects)


def given_keys(fields: Fields, keys: Iterable[str]) -> list[str]:
    """Return those of the keys that have a value other than null."""
    return [key for key in keys if fields.get(key) is not None]


def without_nulls(fields: Fields) -> Fields:
    """Drop the keys whose value is null, which a template would take for present."""
    return {key: value for key, value in fields.items() if value is not None}
