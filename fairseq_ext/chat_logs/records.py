"""Reading a log's records: from JSON lines, a JSON array, a table with a header, or plain text."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line, read_exact_lines

PROMPT_KEYS = ("prompt", "instruction", "question", "query", "input")
ANSWER_KEYS = ("completion", "output", "response", "answer")
TURNS_KEYS = ("messages", "conversations", "conversation")

OPENS_EVENTS = re.compile(
    r'\s*(data: ?\{\s*"|event: ?(message_start|ping|response\.\w+)\b|: [A-Z ]+\r?\n)'
)
"""The start of server-sent events, in which most APIs stream."""

_EVENT_FIELDS = ("event:", "id:", "retry:", ":")
_LONGEST_HEAD = 100  # Lines.
_JSON = {".jsonl", ".ndjson", ".json"}
_TABLE = {".csv", ".tsv"}
_COLUMNS = {*PROMPT_KEYS, *ANSWER_KEYS, *TURNS_KEYS}
_OPENS_JSON = re.compile(r'\s*(\{\s*"|\[\s*\[?\s*\{|[\[{]\s*$|\[".*"\]\s*$)')
_OPENS_DOCUMENT = re.compile(r"\s*(\[|\{\s*$)")
_FILLED = re.compile(r"\S")
_LONGEST = 2**31 - 2  # A whole array may stand on one line.


class Record(NamedTuple):
    number: int
    """Of its first line, or of its place in an array."""
    place: str
    """The file and that number, for messages."""
    value: dict[str, Any] | str
    """An object, or else a plain text."""


def has_log_name(path: Path) -> bool:
    return bool(_suffixes(path) & (_JSON | _TABLE))


def holds_records(path: Path) -> bool:
    """Whether it is JSON or a table, and not plain text."""
    with suppress(InputError, StopIteration):
        return has_log_name(path) or isinstance(next(read_records(path)).value, dict)
    return False


def _suffixes(path: Path) -> set[str]:
    """The last one, unless that may be one of compression."""
    last = [suffix.lower() for suffix in path.suffixes[-2:]]
    return {*last[-1:]} & (_JSON | _TABLE) or {*last}


def read_records(path: Path, exact: bool = False) -> Iterator[Record]:
    """Read a file in the layout that its name shows, or else its first line.

    Plain text keeps its blank lines.

    Args:
        exact: keep the white space of plain text, and a table's rows that hold nothing else.
    """
    lines = read_exact_lines(path, _LONGEST)
    start = []
    for line in lines:
        start.append(line)
        if line.strip():
            break
    first = start[-1] if start else ""
    lines = chain(start, lines)
    if _suffixes(path) & _TABLE:
        return _table(lines, first, path, exact)
    head = list(islice(lines, _LONGEST_HEAD))
    if (skipped := _lines_before_events(head)) is not None:
        events = chain([""] * skipped, head[skipped:], lines)  # The lines keep their numbers.
        return _lines(map(event_data, events), path)
    lines = chain(head, lines)
    if _suffixes(path) & _JSON or _OPENS_JSON.match(first):
        return (
            _document("".join(lines), path) if _OPENS_DOCUMENT.match(first) else _lines(lines, path)
        )
    if _delimiter(first) and all(len(name.split()) < 3 for name in re.split(r"[,;\t]", first)):
        raise InputError(
            f"{path} could be a table with a header, or hold one text a line; end its name with "
            ".csv, or else remove its first line"
        )
    texts = (line.rstrip("\r\n") if exact else clean_line(line) for line in lines)
    return (Record(n, f"{path}, line {n}", text) for n, text in enumerate(texts, 1))


def _lines_before_events(head: list[str]) -> int | None:
    """Count the HTTP headers, comments and settings before a file's first server-sent event.

    Return None if the file is no stream of events.
    """
    in_headers = False
    for number, line in enumerate(head):
        if OPENS_EVENTS.match(line):
            return number
        if line.startswith("HTTP/"):
            in_headers = True
        elif not line.strip():
            in_headers = False
        elif not (in_headers or line.startswith(_EVENT_FIELDS)):
            break
    return None


def event_data(line: str) -> str:
    """Return the JSON in a line of server-sent events, or an empty text if it has none."""
    if line.startswith(_EVENT_FIELDS):
        return ""
    data = line.removeprefix("data:").strip()
    return "" if data == "[DONE]" else data


def _lines(lines: Iterator[str], path: Path) -> Iterator[Record]:
    advice = "write one whole JSON object on each line"
    for number, line in enumerate(lines, 1):
        if line.strip():
            place = f"{path}, line {number}"
            if not isinstance(value := parse_json(line, place, advice), dict):
                raise InputError(f"{place}: not an object in braces; {advice}")
            yield Record(number, place, value)


def parse_json(text: str, place: str, advice: str = "correct it") -> Any:
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not JSON ({getattr(error, 'msg', error)}); {advice}") from None
    return _checked(value, place)


def _checked(value: Any, place: str) -> Any:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: half of a \\u surrogate pair, which is no character") from None
    return value


def _document(text: str, path: Path) -> Iterator[Record]:
    """One array, or values that may each take several lines."""
    decoder = json.JSONDecoder(strict=False)
    found = []
    start = 0
    end = 0
    line = 1
    while following := _FILLED.search(text, end):
        start, line = following.start(), line + text.count("\n", start, following.start())
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not JSON ({error}); is the file whole?") from None
        found.append((line, f"{path}, line {line}", value))
    if len(found) == 1 and isinstance(items := found[0][2], list) and not _are_turns(items):
        found = [(n, f"{path}, item {n}", item) for n, item in enumerate(items, 1)]
    for number, place, value in found:
        if not (isinstance(value, dict | str) or _are_turns(value)):
            raise InputError(f"{place}: neither an object in braces, nor messages, nor text")
        yield Record(
            number, place, _checked({"messages": value} if _are_turns(value) else value, place)
        )


def _are_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        {"role", "content"} <= {*first} or {"from", "value"} <= {*first}
    )


def _delimiter(header: str) -> str | None:
    """The one by which the line names a column that we know."""
    names = {d: {name.strip().strip('"').lower() for name in header.split(d)} for d in ",\t;"}
    return next((d for d in names if names[d] & _COLUMNS), None)


def _table(lines: Iterator[str], first: str, path: Path, exact: bool) -> Iterator[Record]:
    if not first.strip():
        return
    if not (delimiter := _delimiter(first)):
        raise InputError(
            f"{path}: its first line is no header with a 'prompt' or 'completion' column; add "
            "one, or for one text a line end the file's name with .txt"
        )
    csv.field_size_limit(_LONGEST)
    is_tabbed = ".tsv" in _suffixes(path) and not {*first} & {*",;"}  # One column shows none.
    rows = csv.reader(lines, delimiter="\t" if is_tabbed else delimiter, strict=True)
    header: list[str] = []
    number = 1
    try:
        for row in rows:
            place = f"{path}, line {number}"
            if any(map(str.strip, row)) and not header:
                header = [name.strip().lower() for name in row]
                if twice := sorted(name for name in _COLUMNS if header.count(name) > 1):
                    raise InputError(f"{place}: two columns are named '{twice[0]}'; rename one")
            elif any(map(str.strip, row)) or (exact and header and any(row)):
                yield Record(number, place, _cells(header, row, place))
            number = rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: not CSV ({error}); check its quotes") from None


def _cells(header: list[str], row: list[str], place: str) -> dict[str, Any]:
    if any(row[len(header) :]):
        raise InputError(
            f"{place}: has {len(row)} cells, but the header has {len(header)}; put quotes around a "
            "cell that holds the separator"
        )
    cells = zip(header, (cell.replace("\r\n", "\n") for cell in row), strict=False)
    return {name: cell for name, cell in cells if cell or name in PROMPT_KEYS + ANSWER_KEYS}
