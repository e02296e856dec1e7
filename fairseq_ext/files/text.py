"""Reading text files: one rule for every command."""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.errors import InputError

MAX_LINE_BYTES = 1_000_000
_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
_NAMED = 5
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, which may be `.gz`, `.bz2` or `.xz`; `-` is standard input.

    Only a line feed ends a line. Accents are composed, and each run of white space becomes one
    space, or none at the ends of the line.
    """
    return map(clean_line, read_exact_lines(path))


def read_exact_lines(path: Path, longest: int = MAX_LINE_BYTES) -> Iterator[str]:
    """As `read_lines`, but each line stays as it was written, with its line ending."""
    return iter(TextFile(path, longest))


class TextFile:
    """The lines of `read_exact_lines`, and the descriptor that they are being read from."""

    def __init__(self, path: Path, longest: int = MAX_LINE_BYTES) -> None:
        self._path = path
        self._longest = longest
        self._stream: Any = None

    def __iter__(self) -> Iterator[str]:
        path = self._path
        if str(path) == "-":
            self._stream = sys.stdin.buffer
            yield from _decode(self._stream, "standard input", self._longest)
            return
        library = _COMPRESSED.get(path.suffix)
        with import_module(library).open(path) if library else path.open("rb") as self._stream:
            try:
                yield from _decode(self._stream, str(path), self._longest)
            except Exception as error:  # Each library has errors of its own.
                if not library or isinstance(error, InputError):
                    raise
                raise InputError(
                    f"{path} is not a whole {library} file ({error}); copy it again"
                ) from None

    def fileno(self) -> int:
        return self._stream.fileno()


def _raw_lines(stream: Any, name: str, longest: int) -> Iterator[bytes]:
    """A stray carriage return is white space, unless no line feed parts any text in the file."""
    raws: Iterator[bytes] = iter(lambda: stream.readline(longest + 1), b"")
    ahead = list(islice(raws, 1))
    if ahead and b"\r" in ahead[0].strip() and b"\0" not in ahead[0]:
        for raw in raws if len(ahead[0]) <= longest else ():
            ahead.append(raw)
            if raw.strip():
                break
        else:
            raise InputError(f"{name} ends its lines with carriage returns alone; use line feeds")
    return chain(ahead, raws)


def _decode(stream: Any, name: str, longest: int) -> Iterator[str]:
    for number, raw in enumerate(_raw_lines(stream, name, longest), 1):
        if len(raw) > longest:
            raise InputError(
                f"{name}, line {number}: over {longest:,} bytes long; split it, or check "
                "that the lines end with line feeds"
            )
        try:
            line = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            line = None
        if line is None or "\0" in line:
            raise InputError(f"{name}, line {number}: not UTF-8 text; save the file as UTF-8")
        yield line


def check_text(text: object, place: str) -> None:
    """For text that has not come from a file."""
    if not isinstance(text, str):
        raise InputError(f"{place} is {type(text).__name__}, not text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place} holds half a surrogate pair, U+{ord(text[error.start]):04X}, which is no "
            "character; it was cut within an emoji, or decoded in the wrong encoding"
        ) from None


def clean_line(line: str) -> str:
    return " ".join(unicodedata.normalize("NFC", line).split())


def printable(text: str) -> str:
    """With control characters but tabs and line feeds spelt out, so no terminal obeys them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """For a terminal, with a pilcrow for each line feed."""
    return printable(" ".join(text.replace("\n", " ¶ ").split()))


def count_lines(path: Path) -> int:
    return sum(1 for _ in read_lines(path))


class Extent(NamedTuple):
    """How many lines a text has, with and without the blank ones at its end."""

    lines: int
    filled: int

    @classmethod
    def of(cls, lines: Iterable[str]) -> "Extent":
        number = filled = 0
        for number, line in enumerate(lines, 1):
            if line:
                filled = number
        return cls(number, filled)

    def fits(self, count: int) -> bool:
        """Whether it has `count` lines, either way. Any other surplus may hide a missing line."""
        return count in (self.lines, self.filled)

    def __str__(self) -> str:
        blank = self.lines - self.filled
        return f"{self.filled} lines" + (f" and then {blank} blank" if blank else "")


def name_lines(numbers: Sequence[int]) -> str:
    """For a message: `line 3`, or `lines 3, 8, 9, 12, 20 and 4 more`."""
    more = f" and {len(numbers) - _NAMED} more" if len(numbers) > _NAMED else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_NAMED]))}{more}"


def find_text(path: Path) -> Path:
    """`path`, or else its compressed form."""
    for suffix in ("", *_COMPRESSED):
        if (candidate := Path(f"{path}{suffix}")).is_file():
            return candidate
    raise InputError(f"found neither {path} nor {path}{', '.join(_COMPRESSED)}")
