"""Whether a translation keeps the numbers of its source, however each language writes them."""

import re
from collections import Counter

# Groups of three digits may stand apart, as in 1 000 000; but 1999 300 is two numbers.
_NUMBER = re.compile(r"\d{1,3}(?:[ '\u2019]\d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,]\d+)*")
_TWO_DIGITS = re.compile(r"\d[ '\u2019.,]?\d")
_GROUPING = re.compile(r"\D(?=\d{3}(?!\d))")


def numbers_of(text: str) -> Counter[str]:
    """Each number in one form: 1,000.50, 1.000,50 and 1 000,50 are all 1000.50."""
    joined = (_GROUPING.sub("", number) for number in _NUMBER.findall(text))
    return Counter("".join(str(int(c)) if c.isdecimal() else "." for c in n) for n in joined)


def find_long_numbers(text: str) -> list[tuple[int, int]]:
    """Where the numbers of two or more digits are. A single digit may rightly become a word."""
    return [number.span() for number in _NUMBER.finditer(text) if len(number[0]) > 1]


def changes_numbers(source: str, translation: str) -> bool:
    """Whether the source has numbers of two or more digits, and the translation not just those."""
    if not _TWO_DIGITS.search(source):
        return False
    ours, theirs = (numbers_of(text).items() for text in (source, translation))
    return any(len(number) > 1 for number, _ in ours ^ theirs)
