"""Settings as the fields of a dataclass, which are also command-line flags.

fairseq makes the flags of a task or a criterion from such fields, and `add_flags` makes the rest.
"""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Iterable
from dataclasses import Field, field, fields
from typing import Any, get_args

from fairseq_ext.errors import InputError


def flag(default: object, text: str, **metadata: object) -> Any:
    """`metadata` may hold `metavar`; and `choices`, or a test `valid` and its `demand` in words."""
    return field(default=default, metadata={"help": text, **metadata})


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_flags(
    parser: ArgumentParser,
    options: Iterable[Field[Any]],
    prefix: str = "",
    several: Iterable[str] = (),
) -> None:
    """A flag that is not given stays out of the result. `several` may take more than one value."""
    for option in options:
        text = option.metadata["help"]
        kinds = (option.type, *get_args(option.type))
        how = {
            key: option.metadata[key] for key in ("choices", "metavar") if key in option.metadata
        }
        if bool in kinds:
            how["action"] = "store_true"
        elif int in kinds or float in kinds:
            kind, name = (int, "N") if int in kinds else (float, "R")
            how = {"type": kind, "metavar": name} | how
        if option.name in several:
            how["nargs"] = "+"
        text += f" ({option.default})" if option.default else ""
        parser.add_argument(flag_of(prefix + option.name), default=SUPPRESS, help=text, **how)


def given_flags(settings: type, *sources: object) -> dict[str, Any]:
    """The fields that these objects have as attributes. The first that has one decides it."""
    found = {}
    for option in fields(settings):
        if having := [source for source in sources if hasattr(source, option.name)]:
            value = getattr(having[0], option.name)  # fairseq gives a choice as an enumeration.
            found[option.name] = str(value) if value and "choices" in option.metadata else value
    return found


def check_flags(settings: Any) -> None:
    for option in fields(settings):
        value = getattr(settings, option.name)
        known = option.metadata
        if "choices" in known and value not in (option.default, *known["choices"]):
            demand = f"one of {', '.join(known['choices'])}"
        elif "valid" in known and not known["valid"](value):
            demand = known["demand"]
        else:
            continue
        raise InputError(f"{flag_of(option.name)} must be {demand}, got {value}")
