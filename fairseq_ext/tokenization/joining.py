"""From subwords back to text, without the model that cut them."""

import re
from collections.abc import Sequence

_BYTE = "<0x[0-9A-F]{2}>"
_BYTE_RUN = re.compile(rf"(?<![^ ]){_BYTE}(?: ?{_BYTE})*(?![^ ])")
"""Whole subwords that are all bytes."""


def subword_scheme(symbols: Sequence[str]) -> str | None:
    """Return the value of fairseq's `--post-process` that joins a dictionary's subwords."""
    word_starts = sum(symbol.startswith("▁") for symbol in symbols)
    continued = sum(symbol.endswith("@@") for symbol in symbols)
    if continued > word_starts:
        return "@@ "
    return "sentencepiece" if word_starts else None


def is_byte(subword: str) -> bool:
    return _BYTE_RUN.fullmatch(subword) is not None


def decode_bytes(line: str) -> str:
    """In a line of subwords, turn each run of bytes such as `<0xC3> <0xA9>` into `é`.

    A model with byte fallback writes rare characters so. Bytes that are no character become U+FFFD,
    and white space becomes `▁`, so that no line ever splits.
    """
    if "<0x" not in line:
        return line
    return _BYTE_RUN.sub(_decode_run, line)


def _decode_run(run: re.Match[str]) -> str:
    hex_digits = re.sub("<0x|>", "", run[0])
    text = bytes.fromhex(hex_digits).decode("utf-8", "replace")
    return re.sub(r"[\s\0]", "▁", text)


def join_sentencepiece(line: str) -> str:
    """Turn a line of `▁` subwords into text, which starts with a space if a new word does."""
    return decode_bytes(line).replace(" ", "").replace("▁", " ")


def join_subwords(subwords: list[str], scheme: str | None) -> str:
    """Turn subwords of any `subword_scheme` into text, with a space before each new word."""
    if scheme == "sentencepiece":
        return join_sentencepiece(" ".join(subwords))
    text = "".join(f" {subword}" for subword in subwords)
    return text.replace("@@ ", "") if scheme else text
