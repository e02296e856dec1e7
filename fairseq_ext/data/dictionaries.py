"""Finding, loading and comparing fairseq dictionaries."""

import hashlib
import io
from pathlib import Path

from fairseq.data import Dictionary

from fairseq_ext.errors import InputError


def find_dictionary(places: list[Path], langs: list[str]) -> Path | None:
    names = [*(f"dict.{lang}.txt" for lang in langs), "dict.txt"]
    return next(filter(Path.is_file, (place / name for place in places for name in names)), None)


def load_dictionary(path: Path) -> Dictionary:
    try:
        return Dictionary.load(io.StringIO(path.read_text("utf-8-sig").rstrip()))
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{path} is not a fairseq dictionary: {error}") from None


def digest_dictionary(dictionary: Dictionary) -> str:
    """A digest of the symbols and their order. Counts play no part."""
    return hashlib.sha256("\n".join(dictionary.symbols).encode()).hexdigest()


def subword_scheme(dictionary: Dictionary) -> str | None:
    """The value of fairseq's `--post-process` that joins this dictionary's subwords."""
    if any(symbol.startswith("▁") for symbol in dictionary.symbols):
        return "sentencepiece"
    return "@@ " if any(symbol.endswith("@@") for symbol in dictionary.symbols) else None
