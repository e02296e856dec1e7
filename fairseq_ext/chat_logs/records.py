"""Reading a log's records: from JSON lines, a JSON array, a table with a header, or plain text."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.chat_logs.fields import Fields, check_surrogates, parse_json
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line, read_exact_lines

# The keys, or a table's columns, under which logs and data sets keep each thing.
PROMPT_KEYS = ("prompt", "instruction", "question", "query", "input")
ANSWER_KEYS = ("completion", "output", "response", "answer")
TURNS_KEYS = ("messages", "conversations", "conversation")
KNOWN_KEYS = PROMPT_KEYS + ANSWER_KEYS + TURNS_KEYS

OPENS_EVENTS = re.compile(
    r"""\s* (
        data: [ ]? \{ \s* "
        | event: [ ]? (message_start | ping | response\.\w+) \b
        | : [ ] [A-Z ]+ \r?\n       # a comment in capitals, which keeps the connection open
    )""",
    re.VERBOSE,
)
"""The start of server-sent events, in which most APIs stream."""
_EVENT_FIELDS = ("event:", "id:", "retry:", ":")
_LINES_BEFORE_EVENTS = 100  # The first event is sought within so many lines.

_OPENS_JSON = re.compile(
    r"""\s* (
        \{ \s* "                    # an object
        | \[ \s* \[? \s* \{         # an array of objects, or of conversations
        | [\[{] \s* $               # an opening bracket alone
        | \[ " .* " \] \s* $        # an array of texts
    )""",
    re.VERBOSE,
)
_OPENS_DOCUMENT = re.compile(r"\s*(\[|\{\s*$)")
"""An array, or an object that takes several lines."""
_NOT_SPACE = re.compile(r"\S")

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_LOG_SUFFIXES = _JSON_SUFFIXES | _TABLE_SUFFIXES
_LONGEST_LINE = 2**31 - 2  # A whole array may stand on one line.
_LONGEST_COLUMN_NAME = 2  # In words.


class Record(NamedTuple):
    """One entry of a log."""

    number: int
    """The number of its first line, or of its place in an array."""
    place: str
    """The file and that number, for messages."""
    value: Fields | str
    """An object, or else a plain text."""


def has_log_name(path: Path) -> bool:
    """Whether a file's name shows it to be JSON or a table."""
    return _layout_suffix(path) is not None


def _layout_suffix(path: Path) -> str | None:
    """Return the suffix that names JSON or a table. One of compression may follow it."""
    for suffix in reversed(path.suffixes[-2:]):
        if suffix.lower() in _LOG_SUFFIXES:
            return suffix.lower()
    return None


def read_records(path: Path, exact: bool = False) -> Iterator[Record]:
    """Read a file in the layout that its name shows, or else its first line.

    Plain text keeps its blank lines.

    Args:
        exact: keep the white space of plain text, and a table's rows that hold nothing else.
    """
    suffix = _layout_suffix(path)
    first_line, lines = _peek_first_line(read_exact_lines(path, _LONGEST_LINE))
    if suffix in _TABLE_SUFFIXES:
        return _read_table(lines, first_line, path, exact)

    head = list(islice(lines, _LINES_BEFORE_EVENTS))
    lines = chain(head, lines)
    first_event = _find_first_event(head)
    if first_event is not None:
        payloads = (event_data(line) for line in islice(lines, first_event, None))
        return _read_json_lines(payloads, path, first_number=first_event + 1)

    if suffix in _JSON_SUFFIXES or _OPENS_JSON.match(first_line):
        if _OPENS_DOCUMENT.match(first_line):
            return _read_json_document("".join(lines), path)
        return _read_json_lines(lines, path)

    if _could_be_header(first_line):
        raise InputError(
            f"{path} could be a table with a header, or hold one text a line; end its name with "
            ".csv, or else remove its first line"
        )
    return _read_plain_text(lines, path, exact)


def _peek_first_line(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Return the first line that is not blank, if there is one, and all the lines again."""
    taken = []
    for line in lines:
        taken.append(line)
        if line.strip():
            return line, chain(taken, lines)
    return "", iter(taken)


def _read_plain_text(lines: Iterable[str], path: Path, exact: bool) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        text = line.rstrip("\r\n") if exact else clean_line(line)
        yield Record(number, f"{path}, line {number}", text)


def _find_first_event(head: list[str]) -> int | None:
    """Return the index of the first server-sent event, behind any headers, comments and settings.

    Return None if the lines do not open a stream of events.
    """
    in_http_headers = False
    for index, line in enumerate(head):
        if OPENS_EVENTS.match(line):
            return index
        if line.startswith("HTTP/"):
            in_http_headers = True
        elif not line.strip():
            in_http_headers = False
        elif not in_http_headers and not line.startswith(_EVENT_FIELDS):
            break
    return None


def event_data(line: str) -> str:
    """Return the JSON in a line of server-sent events, or an empty text if it has none."""
    if line.startswith(_EVENT_FIELDS):
        return ""
    data = line.removeprefix("data:").strip()
    return "" if data == "[DONE]" else data


def _read_json_lines(lines: Iterable[str], path: Path, first_number: int = 1) -> Iterator[Record]:
    advice = "write one whole JSON object on each line"
    for number, line in enumerate(lines, first_number):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        value = parse_json(line, place, advice)
        if not isinstance(value, dict):
            raise InputError(f"{place}: not an object in braces; {advice}")
        yield Record(number, place, value)


class _JsonValue(NamedTuple):
    line: int
    value: Any


def _read_json_document(text: str, path: Path) -> Iterator[Record]:
    """Read one array of records, or else records that may each take several lines."""
    values = _decode_values(text, path)
    if len(values) == 1:
        only = values[0].value
        if isinstance(only, list) and not _is_conversation(only):
            for number, item in enumerate(only, 1):
                yield _json_record(item, number, f"{path}, item {number}")
            return
    for line, value in values:
        yield _json_record(value, line, f"{path}, line {line}")


def _decode_values(text: str, path: Path) -> list[_JsonValue]:
    """Parse the JSON values that follow each other in a text, and note where each starts."""
    decoder = json.JSONDecoder(strict=False)
    values = []
    line = 1
    start = 0
    end = 0
    while opening := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, opening.start())
        start = opening.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not JSON ({error}); is the file whole?") from None
        values.append(_JsonValue(line, value))
    return values


def _json_record(value: Any, number: int, place: str) -> Record:
    if _is_conversation(value):
        value = {"messages": value}
    if not isinstance(value, dict | str):
        raise InputError(f"{place}: neither an object in braces, nor messages, nor text")
    check_surrogates(value, place)
    return Record(number, place, value)


def _is_conversation(value: Any) -> bool:
    """Whether a value is a list of messages, in the usual form or in ShareGPT's."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    keys = value[0].keys()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _find_delimiter(header: str) -> str | None:
    """Return the delimiter by which a line names a column that we know, if there is one."""
    for delimiter in ",\t;":
        for cell in header.split(delimiter):
            name = cell.strip().strip('"').lower()
            if name in KNOWN_KEYS:
                return delimiter
    return None


def _could_be_header(line: str) -> bool:
    if _find_delimiter(line) is None:
        return False
    names = re.split(r"[,;\t]", line)
    return all(len(name.split()) <= _LONGEST_COLUMN_NAME for name in names)


def _read_table(lines: Iterable[str], first_line: str, path: Path, exact: bool) -> Iterator[Record]:
    if not first_line:
        return
    csv.field_size_limit(_LONGEST_LINE)
    rows = csv.reader(lines, delimiter=_table_delimiter(first_line, path), strict=True)
    header: list[str] = []
    number = 1
    try:
        for row in rows:
            place = f"{path}, line {number}"
            has_text = any(cell.strip() for cell in row)
            if not header:
                if has_text:
                    header = _read_header(row, place)
            elif has_text or (exact and any(row)):
                yield Record(number, place, _name_cells(header, row, place))
            number = rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: not CSV ({error}); check its quotes") from None


def _table_delimiter(header: str, path: Path) -> str:
    delimiter = _find_delimiter(header)
    if delimiter is None:
        raise InputError(
            f"{path}: its first line is no header with a 'prompt' or 'completion' column; add "
            "one, or for one text a line end the file's name with .txt"
        )
    # A header of one column shows no delimiter, so the file's name decides.
    if _layout_suffix(path) == ".tsv" and "," not in header and ";" not in header:
        return "\t"
    return delimiter


def _read_header(row: list[str], place: str) -> list[str]:
    header = [name.strip().lower() for name in row]
    for name in sorted(KNOWN_KEYS):
        if header.count(name) > 1:
            raise InputError(f"{place}: two columns are named '{name}'; rename one")
    return header


def _name_cells(header: list[str], row: list[str], place: str) -> Fields:
    """Return a row as an object. An empty cell is left out, unless it is a prompt or an answer."""
    surplus = row[len(header) :]
    if any(surplus):
        raise InputError(
            f"{place}: has {len(row)} cells, but the header has {len(header)}; put quotes around a "
            "cell that holds the separator"
        )
    fields = {}
    for name, cell in zip(header, row, strict=False):
        if cell or name in PROMPT_KEYS or name in ANSWER_KEYS:
            fields[name] = cell.replace("\r\n", "\n")
    return fields
