"""Reading JSON values of which any may be absent, null or of another type."""

from typing import Any

Fields = dict[str, Any]


def object_at(fields: Fields, key: str) -> Fields:
    """Return the object under a key, or else an empty one."""
    value = fields.get(key)
    return value if isinstance(value, dict) else {}


def objects_at(fields: Fields, key: str) -> list[Fields]:
    """Return the objects in the list under a key."""
    value = fields.get(key)
    if not isinstance(value, list):
        return []
    return [one for one in value if isinstance(one, dict)]


def text_at(fields: Fields, key: str) -> str:
    """Return the text under a key, or else an empty one."""
    value = fields.get(key)
    return value if isinstance(value, str) else ""


def without_nulls(fields: Fields) -> Fields:
    """Drop the keys whose value is null, which a template would take for present."""
    return {key: value for key, value in fields.items() if value is not None}
