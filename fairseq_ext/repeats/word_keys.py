"""Which words of a text count as the same when the loop rule looks for a new pair.

Two kinds of text would fool a rule that compared only spelling. A loop may number or time its
lines, and so seem new for ever. A grid has so few values that it soon seems to repeat itself.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from fairseq_ext.repeats.prose import LIST_ITEM, RULED_LINE
from fairseq_ext.repeats.words import WRITING, Span, Word, split_words

_COUNTER_KEY = object()
_STAMP_KEY = object()
_RECENT_NUMBERS = 8  # A counter follows on from one of so many numbers.

_LINE = re.compile(r"[^\n]+\n*|\n+")
# A time that gives its seconds. Hours and minutes alone are the content of a timetable.
_TIME = r"(?: \d{1,2}:\d\d (?: :\d\d (?:[.,]\d{1,9})? | [.,]\d{1,9} ) | \d{1,5}\.\d{1,3}s )"
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[ T]"
_BEFORE_WORDS = r"(?= \W{1,8} [^\W\d] | Z \W{1,8} [^\W\d] )"
_OPENING_STAMP = re.compile(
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

_SHORTEST_ROW = 3  # In words.
_LONGEST_ROW = 150
_MOST_VALUES = 4  # A line with more different words of a language is read as a sentence.
_ROW_REACH = 2  # A row's like is at most so many lines away, since a ruled line may part the two.
_WORDS_PER_GROUP = 4  # In a row without writing, so many words count as one.


def keyed_words(text: str, passage: Span) -> Iterable[Word]:
    """Return the words of a passage, with keys that see through counters, time stamps and grids."""
    lines = _key_counters_and_stamps(text, passage)
    rows = _cut_into_rows(text, lines)
    return chain.from_iterable(_key_grid_rows(text, rows))


def _key_counters_and_stamps(text: str, passage: Span) -> Iterator[list[Word]]:
    """Yield the words of each line, with one key for all counters and one for all time stamps.

    A *counter* is a number that is one more than a recent one. A *time stamp* opens a line of a
    transcript or a log, though Whisper's stand anywhere.
    """
    recent: deque[int] = deque(maxlen=_RECENT_NUMBERS)
    for line in _LINE.finditer(text, passage.start, passage.end):
        start, end = line.span()
        opening_stamp = _OPENING_STAMP.match(text, start, passage.end)
        end_of_stamp = opening_stamp.end() if opening_stamp else start
        in_whisper_stamps: set[int] = set()
        for stamp in _WHISPER_STAMP.finditer(text, start, end):
            in_whisper_stamps.update(range(stamp.start(), stamp.end()))

        words = list(split_words(text, start, end))
        for word in words:
            if word.number is None:
                continue
            if word.end <= end_of_stamp or word.start in in_whisper_stamps:
                word.key = _STAMP_KEY
                word.number = None
                continue
            if word.number - 1 in recent:
                word.key = _COUNTER_KEY
            recent.append(word.number)
        if words:
            yield words


def _cut_into_rows(text: str, lines: Iterable[list[Word]]) -> list[list[Word]]:
    """Cut the lines after each closing square bracket, and join the scraps without writing.

    So a matrix has the same rows whether it is on one line or has one number a line.
    """
    rows: list[list[Word]] = []
    row: list[Word] = []
    for line in lines:
        start = line[0].start
        end = line[-1].end
        has_bracket = text.find("]", start, end) >= 0
        if has_bracket:
            for word in line:
                row.append(word)
                if word.key == "]" and len(row) >= _SHORTEST_ROW:
                    rows.append(row)
                    row = []
        else:
            row += line
        if not row:
            continue
        is_scrap = min(len(line), len(row)) < _SHORTEST_ROW
        start_of_rest = max(start, row[0].start)
        if not is_scrap or WRITING.search(text, start_of_rest, end):
            rows.append(row)
            row = []
    rows.append(row)
    return rows


def _key_grid_rows(text: str, rows: list[list[Word]]) -> Iterator[list[Word]]:
    """Yield the rows, with the words of those that belong to a grid keyed by their whole row.

    Such a row is a ruled line, or has few values and as many words as one nearby. So a row that
    has not come before is news. One without writing also counts for fewer words, since an empty
    board or a matrix of zeros repeats its rows rightly.
    """
    sizes = [len(row) for row in rows]
    for index, row in enumerate(rows):
        if not _SHORTEST_ROW <= len(row) <= _LONGEST_ROW:
            yield row
            continue
        first_nearby = max(index - _ROW_REACH, 0)
        sizes_nearby = sizes[first_nearby : index + _ROW_REACH + 1]
        if sizes_nearby.count(len(row)) > 1:
            yield _key_row(text, row)
        elif RULED_LINE.fullmatch(text, row[0].start, row[-1].end):
            yield _group_words(row)
        else:
            yield row


def _key_row(text: str, row: list[Word]) -> list[Word]:
    """Return the words that stand for a row which has its like nearby."""
    first = row[0]
    values = set(WRITING.findall(text, first.start, row[-1].end))
    if len(values) > _MOST_VALUES:
        return row
    keys = tuple([word.key for word in row])
    if _STAMP_KEY in keys:  # The times of a subtitle belong to its words.
        return row
    if not values:
        return _group_words(row)
    if LIST_ITEM.match(text, first.start):
        return row
    return [Word(first.start, first.end, keys), *row[1:]]


def _group_words(row: list[Word]) -> list[Word]:
    """Return one word for each few of a row's. All of them are new if the row is."""
    keys = tuple([word.key for word in row])
    row_key = hash(keys)  # A tuple would be hashed anew for each word.
    group_size = min(_WORDS_PER_GROUP, len(row) - 1)  # Even the narrowest row counts for two words.
    grouped = []
    for index in range(0, len(row), group_size):
        group = row[index : index + group_size]
        grouped.append(Word(group[0].start, group[-1].end, (row_key, index)))
    return grouped
