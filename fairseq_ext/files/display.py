"""Putting text, line numbers and paths into a form for a message or a table."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_NAMED_LINES = 5


def printable(text: str) -> str:
    """Escape the control characters other than tab and line feed, so no terminal obeys them."""
    return _CONTROL_CHARACTER.sub(_escape, text)


def _escape(control: re.Match[str]) -> str:
    return ascii(control[0]).strip("'")


def one_line(text: str) -> str:
    """Make a text one printable line, with a pilcrow for each line feed."""
    words = text.replace("\n", " ¶ ").split()
    return printable(" ".join(words))


def name_lines(numbers: Sequence[int]) -> str:
    """List line numbers for a message: `line 3`, or `lines 3, 8, 9, 12, 20 and 4 more`."""
    noun = "lines" if len(numbers) > 1 else "line"
    named = ", ".join(str(number) for number in numbers[:_MAX_NAMED_LINES])
    others = len(numbers) - _MAX_NAMED_LINES
    if others > 0:
        return f"{noun} {named} and {others} more"
    return f"{noun} {named}"


def short_names(paths: Sequence[str | Path]) -> list[str]:
    """Name each path without the folders that all of them share, or as given if they share none."""
    if not paths:
        return []
    folders = [os.path.dirname(os.path.abspath(path)) for path in paths]
    shared = os.path.commonpath(folders)
    if shared == os.sep:
        return [str(path) for path in paths]
    return [os.path.relpath(path, shared) for path in paths]
