"""Whether a translation keeps the numbers of its source, however each language writes them."""

import re
from collections import Counter

# Groups of three digits may stand apart, as in 1 000 000; but 1999 300 is two numbers.
_NUMBER = re.compile(r"\d{1,3}(?:[ '\u2019]\d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,]\d+)*")
_GROUPING = re.compile(r"\D(?=\d{3}(?!\d))")


def numbers_of(text: str) -> Counter[str]:
    """Each number in one form: 1,000.50, 1.000,50 and 1 000,50 are all 1000.50."""
    joined = (_GROUPING.sub("", number) for number in _NUMBER.findall(text))
    return Counter("".join(str(int(c)) if c.isdecimal() else "." for c in n) for n in joined)
