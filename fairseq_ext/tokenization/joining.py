"""From subwords back to text, without the model that cut them."""

import re
from collections.abc import Sequence

_BYTES = re.compile(r"(?<![^ ])<0x[0-9A-F]{2}>(?: ?<0x[0-9A-F]{2}>)*(?![^ ])")


def subword_scheme(symbols: Sequence[str]) -> str | None:
    """The value of fairseq's `--post-process` that joins a dictionary's subwords."""
    starts = sum(symbol.startswith("▁") for symbol in symbols)
    if sum(symbol.endswith("@@") for symbol in symbols) > starts:
        return "@@ "
    return "sentencepiece" if starts else None


def is_byte(piece: str) -> bool:
    return _BYTES.fullmatch(piece) is not None


def spell_bytes(pieces: str) -> str:
    """In pieces that are separated by spaces, turn each run such as `<0xC3> <0xA9>` into `é`.

    A model with byte fallback writes rare characters so. Bytes that are no character become U+FFFD,
    and white space becomes `▁`, so that no line ever splits.
    """

    def spell(run: re.Match[str]) -> str:
        text = bytes.fromhex(re.sub("<0x|>", "", run[0])).decode("utf-8", "replace")
        return re.sub(r"[\s\0]", "▁", text)

    return _BYTES.sub(spell, pieces) if "<0x" in pieces else pieces


def join_pieces(pieces: str) -> str:
    """The text of pieces that are separated by spaces. It starts with one if a new word does."""
    return spell_bytes(pieces).replace(" ", "").replace("▁", " ")


def piece_text(symbols: list[str], scheme: str | None) -> str:
    """Plain text, which starts with a space if it starts with a new word."""
    if scheme == "sentencepiece":
        return join_pieces(" ".join(symbols))
    text = "".join(f" {symbol}" for symbol in symbols)
    return text.replace("@@ ", "") if scheme else text
