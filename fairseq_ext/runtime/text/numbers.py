"""Whether a translation keeps the numbers of its source, however each language writes them."""

import re
from collections import Counter

_NUMBER = re.compile(
    r"""
    \d{1,3} (?:[ '\u2019]\d{3}(?!\d))+ (?:[.,]\d+)?  # 1 000 000,5; but 1999 300 is two numbers.
    | \d+ (?:[.,]\d+)*                               # 1,000,000.5
    """,
    re.VERBOSE,
)
_TWO_DIGITS = re.compile(r"\d[ '\u2019.,]?\d")
_GROUP_SEPARATOR = re.compile(r"\D(?=\d{3}(?!\d))")


def count_numbers(text: str) -> Counter[str]:
    """Count the numbers of a text in one form: 1,000.50, 1.000,50 and 1 000,50 are all 1000.50."""
    return Counter(_normalise(number) for number in _NUMBER.findall(text))


def _normalise(number: str) -> str:
    """Write a number in ASCII digits, without grouping, and with a point for any other sign."""
    ungrouped = _GROUP_SEPARATOR.sub("", number)
    return "".join(str(int(sign)) if sign.isdecimal() else "." for sign in ungrouped)


def find_long_numbers(text: str) -> list[tuple[int, int]]:
    """Find the numbers of two or more digits. A single digit may rightly become a word."""
    return [number.span() for number in _NUMBER.finditer(text) if len(number[0]) > 1]


def changes_numbers(source: str, translation: str) -> bool:
    """Tell whether a source has numbers of two or more digits, and its translation other ones."""
    if not _TWO_DIGITS.search(source):
        return False
    given = count_numbers(source)
    written = count_numbers(translation)
    differing = given.items() ^ written.items()
    return any(len(number) > 1 for number, _ in differing)
