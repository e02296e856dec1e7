"""Reading text files: one rule for every command."""

import gzip
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairseq_ext.errors import InputError

MAX_LINE_BYTES = 1_000_000


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, gzipped if it is named `.gz`; `-` is standard input.

    Only a line feed ends a line. Accents are composed, and each run of white space becomes one
    space, or none at the ends of the line.
    """
    if str(path) == "-":
        yield from _decode(sys.stdin.buffer, "standard input")
        return
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            yield from _decode(stream, str(path))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}); copy it again") from None


def _decode(stream: Any, name: str) -> Iterator[str]:
    for number, raw in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
        if len(raw) > MAX_LINE_BYTES:
            raise InputError(
                f"{name}, line {number}: over {MAX_LINE_BYTES:,} bytes long; split it, or check "
                "that the lines end with line feeds"
            )
        try:
            line = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            line = None
        if line is None or "\0" in line:
            raise InputError(f"{name}, line {number}: not UTF-8 text; save the file as UTF-8")
        if number == 1 and line.endswith("\r") and line.count("\r") > 1:
            raise InputError(f"{name} ends its lines with carriage returns alone; use line feeds")
        yield clean_line(line)


def clean_line(line: str) -> str:
    return " ".join(unicodedata.normalize("NFC", line).split())


def count_lines(path: Path) -> int:
    return sum(1 for _ in read_lines(path))


def find_text(path: Path) -> Path:
    """`path`, or else its gzipped twin."""
    for candidate in (path, Path(f"{path}.gz")):
        if candidate.is_file():
            return candidate
    raise InputError(f"found neither {path} nor {path}.gz")
