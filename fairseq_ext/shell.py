"""Writing a command so that it can be pasted into a shell, and no terminal obeys its words."""

import os
import shlex
from collections.abc import Iterable


def shell_line(words: Iterable[object]) -> str:
    """Join the words, each quoted as a shell needs it."""
    return " ".join(shell_word(word) for word in words)


def shell_word(word: object) -> str:
    """Quote one word. Control characters are spelt out, in the form that bash and zsh read."""
    text = str(word)
    if text.isprintable():
        return shlex.quote(text)
    escaped = "".join(_escape(character) for character in text)
    return f"$'{escaped}'"


def _escape(character: str) -> str:
    if character.isprintable() and character not in "\\'":
        return character
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
