"""Finding the loops that have no words: endless white space, or one sign or syllable."""

import heapq
import re
from collections.abc import Iterator

from fairseq_ext.repeats.words import RULING_SIGNS, Span

LAYOUT_RUN = 300
"""The most characters in a right run of white space, or of signs that can rule a line."""
OTHER_RUN = 100
"""The most characters in a right run of anything else, such as a letter or an emoji.

Such a character may take four tokens, and a training answer has 400.
"""

_BLANK = re.compile(rf"(?<!\s)\s{{{LAYOUT_RUN + 1},}}")
_UNBROKEN = re.compile(rf"(?<!\S)\S{{{OTHER_RUN + 1},}}")
_REPEATED = re.compile(r"(?P<unit>\D{1,10}?)(?P=unit){9,}")
_RULING = re.compile(f"[{RULING_SIGNS}]")


def find_runs(text: str) -> Iterator[Span]:
    """Yield each run that is too long to be a ruler, an indentation or a cry, in order."""
    blanks = (Span(*found.span()) for found in _BLANK.finditer(text))
    return heapq.merge(blanks, _repeated_units(text))


def _repeated_units(text: str) -> Iterator[Span]:
    """Yield the long runs of a few characters, each from where they come for the second time."""
    for unbroken in _UNBROKEN.finditer(text):
        for run in _REPEATED.finditer(text, unbroken.start(), unbroken.end()):
            longest = LAYOUT_RUN if _RULING.search(run["unit"]) else OTHER_RUN
            if run.end() - run.start() > longest:
                yield Span(run.end("unit"), run.end())
