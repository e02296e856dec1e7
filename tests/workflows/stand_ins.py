"""Commands that do nothing, and reading the command lines that a workflow prints."""

import shlex
from dataclasses import field, make_dataclass
from typing import ClassVar


def settings_of(command, *arguments, **flags):
    """Make the settings of a made-up command, with these positional arguments and flags."""
    positional = [f"argument{number}" for number in range(len(arguments))]
    keywords = [(name, object, field(default=None, kw_only=True)) for name in flags]
    kind = make_dataclass("Settings", [("COMMAND", ClassVar[str], command), *positional, *keywords])
    return kind(*arguments, **flags)


def do_nothing(_settings):
    pass


def printed_commands(capsys):
    """List the words of each command that has been printed since the last call."""
    lines = capsys.readouterr().err.splitlines()
    return [shlex.split(line.removeprefix("$ ")) for line in lines if line.startswith("$ ")]
