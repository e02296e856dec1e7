"""Spelling a command's settings as the command line that does the same.

The settings of a command are a dataclass. Its fields before `KW_ONLY` are the command's positional
arguments, and each of the others is named after its flag. A field that is itself a dataclass holds
more flags. A flag is spelt unless it has its field's default.

The keys in a workflow's record are made of these words. So the order of the fields and their
defaults are part of that stored format, and a new field needs a default.
"""

import json
from collections.abc import Collection
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from fairseq_ext.flags import flag_of

Word = str | int | float | Path
"""A word of a command line. A `Path` stays one, so that a stage's key can leave it out."""

_SHORT_FLAGS = {"source_lang": "-s", "target_lang": "-t"}


class Place(str):
    """A word that names a model or a file as the user has spelt it. It counts as a `Path`."""


class CommandSettings(Protocol):
    """The dataclass of one command's settings."""

    COMMAND: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


def command_line(settings: CommandSettings, without: Collection[str] = ()) -> list[Word]:
    """List the arguments of `fairseq-ext` for these settings, but for the fields in `without`."""
    words: list[Word] = [settings.COMMAND]
    for option in fields(settings):
        if option.name in without:
            continue
        value = getattr(settings, option.name)
        if option.kw_only:
            words += _spell_field(option, value, without)
        else:
            words.append(value)
    return words


def _spell_field(option: Field[Any], value: Any, without: Collection[str]) -> list[Word]:
    """Spell a keyword field as no flag, one or several."""
    if value == _default_of(option):
        return []
    words: list[Word] = []
    if is_dataclass(value):
        for inner in fields(value):
            if inner.name not in without:
                words += _spell_field(inner, getattr(value, inner.name), without)
    elif option.metadata.get("holds_flags"):
        for name, own_value in value.items():
            words += _spell_flag(flag_of(name), own_value)
    elif isinstance(value, list):
        for item in value:
            words += _spell_flag(_flag_of_field(option), item)
    elif option.metadata.get("metavar") == "FILE":
        words += [_flag_of_field(option), Place(value)]
    else:
        words += _spell_flag(_flag_of_field(option), value)
    return words


def _default_of(option: Field[Any]) -> object:
    if option.default_factory is not MISSING:
        return option.default_factory()
    return option.default


def _flag_of_field(option: Field[Any]) -> str:
    if option.name in _SHORT_FLAGS:
        return _SHORT_FLAGS[option.name]
    return option.metadata.get("flag", flag_of(option.name))


def _spell_flag(flag: str, value: Any) -> list[Word]:
    if value is True:
        return [flag]
    if value is False:
        return ["--no-" + flag.removeprefix("--")]
    if flag == "--prefix":  # Its text may begin with a hyphen.
        return [f"{flag}={value}"]
    if isinstance(value, list):
        return [flag, *(_spell_value(item) for item in value)]
    return [flag, _spell_value(value)]


def _spell_value(value: Word | dict[str, Any]) -> Word:
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
