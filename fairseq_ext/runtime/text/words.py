"""Words in any script. Python's `\\w` knows neither combining marks nor scripts without spaces."""

import re
import unicodedata

Range = tuple[int, int]
"""The start and the end of some characters, or of some words."""

_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
# Over the classes below: a run of letters and digits with its inner joints; else one character.
_WORD = re.compile(r"[ad][adm]*(?:(?:-|(?<=d),(?=d))[ad][adm]*)*|\Sm*")


class _Classes(dict[int, str]):
    """For `str.translate`: `a` letter, `u` letter without spaces, `d` digit, `m` mark, `-` joint
    of words, `,` joint of digits, `.` any other sign, and space."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if character.isspace():
            found = " "
        elif character.isdecimal():
            found = "d"
        elif character.isalnum():
            found = "u" if unicodedata.name(character, "").startswith(_UNSPACED) else "a"
        elif unicodedata.category(character) in ("Mn", "Mc", "Me", "Cf"):
            found = "m"
        else:
            found = "-" if character in "-'’" else "," if character in ".," else "."
        self[code] = found
        return found


_CLASSES = _Classes()


def find_words(text: str) -> list[Range]:
    """A sign is a word of its own, and so is each character of a script without spaces."""
    return [word.span() for word in _WORD.finditer(text.translate(_CLASSES))]


def is_spaced(character: str) -> bool:
    """Whether it is a letter or digit of a script that parts its words with spaces."""
    return character.translate(_CLASSES) in ("a", "d")


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))
