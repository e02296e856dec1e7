"""Numbers that only count or stamp what is said, and so are no news."""

import re
from collections import deque
from collections.abc import Iterator

from fairseq_ext.repeats.words import Span, Word, words

STAMP = object()
"""The key of each number in a time stamp."""

_COUNTER = object()
_RECENT = 8  # A counter follows on from one of so many numbers.

_LINE = re.compile(r"[^\n]+\n*|\n+")
# A time that gives its seconds. Hours and minutes alone are the content of a timetable.
_TIME = r"(?: \d{1,2}:\d\d (?: :\d\d (?:[.,]\d{1,9})? | [.,]\d{1,9} ) | \d{1,5}\.\d{1,3}s )"
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[ T]"
_BEFORE_WORDS = r"(?= \W{1,8} [^\W\d] | Z \W{1,8} [^\W\d] )"
_STAMP = re.compile(
    rf"""[^\w\n]{{0,8}} (?:
        # The start and the end of a subtitle.
        {_TIME} [ ]? -{{1,2}}> [ ]? {_TIME}
        # A time or a range, which is followed by words.
        | (?:{_DATE})? {_TIME} (?: [ ]? [-–] [ ]? {_TIME} )? {_BEFORE_WORDS}
        # The two times of a subtitle in SubStation Alpha.
        | Dialogue: [ ]? \d+ , {_TIME} , {_TIME}
        # Minutes and seconds in brackets, perhaps after the speaker's name.
        | (?: \w[\w ]{{0,30}} )? [\[(] \d{{1,2}}:\d\d {_BEFORE_WORDS}
    )""",
    re.VERBOSE,
)
_WHISPER_STAMP = re.compile(r"<\|\d{1,4}\.\d\d\|>")


def counted_lines(text: str, passage: Span) -> Iterator[list[Word]]:
    """Yield the words of each line, with one key for all counters and one for all time stamps.

    A *counter* is a number that is one more than a recent one. A *time stamp* opens a line of a
    transcript or a log, though Whisper's stand anywhere.
    """
    recent: deque[int] = deque(maxlen=_RECENT)
    for found in _LINE.finditer(text, passage.start, passage.end):
        line = list(words(text, found.start(), found.end()))
        stamp = _STAMP.match(text, found.start(), passage.end)
        within = _WHISPER_STAMP.finditer(text, found.start(), found.end())
        stamped = {place for one in within for place in range(*one.span())}
        for word in line:
            if word.number is None:
                continue
            if word.start in stamped or (stamp and word.end <= stamp.end()):
                word.key = STAMP
                word.number = None
                continue
            if word.number - 1 in recent:
                word.key = _COUNTER
            recent.append(word.number)
        if line:
            yield line
