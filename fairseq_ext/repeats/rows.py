"""Reading a grid by its rows, since its few values soon run out of new pairs."""

from collections.abc import Iterable
from itertools import chain

from fairseq_ext.repeats.counters import STAMP
from fairseq_ext.repeats.prose import LIST_ITEM, RULED_LINE
from fairseq_ext.repeats.words import WRITING, Word

_FEWEST_WORDS = 3
_MOST_WORDS = 150
_MOST_VALUES = 4  # A line with more different words of a language is read as a sentence.
_REACH = 2  # A row's like is at most so many lines away, since a ruled line may part the two.
_BARE_WORDS = 4  # In a row without writing, so many words count as one.


def read_rows(text: str, lines: Iterable[list[Word]]) -> Iterable[Word]:
    """Return the words of the lines of `text`, with those of each row keyed by the whole row.

    A *row* is a ruled line, or a line or bracketed list of few values that has as many words as one
    nearby. So a row that has not come before is news. One without writing also counts for fewer
    words, since an empty board or a matrix of zeros repeats its rows rightly.
    """
    rows = _possible_rows(text, lines)
    sizes = [len(row) for row in rows]
    for place, row in enumerate(rows):
        if not _FEWEST_WORDS <= len(row) <= _MOST_WORDS:
            continue
        nearby = sizes[max(place - _REACH, 0) : place + _REACH + 1]
        if nearby.count(len(row)) > 1:
            rows[place] = _read_row(text, row)
        elif RULED_LINE.fullmatch(text, row[0].start, row[-1].end):
            rows[place] = _shortened(row)
    return chain.from_iterable(rows)


def _possible_rows(text: str, lines: Iterable[list[Word]]) -> list[list[Word]]:
    """Cut the lines after each closing square bracket, and join the scraps without writing.

    So a matrix has the same rows whether it is on one line or has one number a line.
    """
    rows: list[list[Word]] = []
    row: list[Word] = []
    for line in lines:
        start = line[0].start
        end = line[-1].end
        if text.find("]", start, end) < 0:
            row += line
        else:
            for word in line:
                row.append(word)
                if word.key == "]" and len(row) >= _FEWEST_WORDS:
                    rows.append(row)
                    row = []
        if not row:
            continue
        is_scrap = min(len(line), len(row)) < _FEWEST_WORDS
        if not is_scrap or WRITING.search(text, max(start, row[0].start), end):
            rows.append(row)
            row = []
    rows.append(row)
    return rows


def _read_row(text: str, row: list[Word]) -> list[Word]:
    """Return the words that stand for a line which has its like nearby."""
    values = set(WRITING.findall(text, row[0].start, row[-1].end))
    if len(values) > _MOST_VALUES:
        return row
    keys = tuple([word.key for word in row])
    if STAMP in keys:  # The times of a subtitle belong to its words.
        return row
    if not values:
        return _shortened(row)
    if LIST_ITEM.match(text, row[0].start):
        return row
    return [Word(row[0].start, row[0].end, keys), *row[1:]]


def _shortened(row: list[Word]) -> list[Word]:
    """Return one word for each few of a row's. All of them are new if the row is."""
    whole = hash(tuple([word.key for word in row]))  # A tuple would be hashed anew for each word.
    step = min(_BARE_WORDS, len(row) - 1)  # Even the narrowest row counts for two words.
    shortened = []
    for place in range(0, len(row), step):
        group = row[place : place + step]
        shortened.append(Word(group[0].start, group[-1].end, (whole, place)))
    return shortened
