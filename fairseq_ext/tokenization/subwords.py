"""The kinds of subwords, without fairseq: cutting a line into them, and joining them again."""

import io
import json
import logging
import math
from collections.abc import Container, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path

import sentencepiece

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.tokenization.joining import is_byte, join_pieces

logger = logging.getLogger(__name__)

SENTENCEPIECE = "sentencepiece.model"
CODES = "bpe.codes"
TOKENIZER_JSON = "tokenizer.json"
TARGET_SENTENCEPIECE = "sentencepiece.target.model"
"""Marian has a model for each side."""

# A joint dictionary of two subword models has about half of its words from either.
_REFUSED_OVERLAP = 0.4
_DOUBTFUL_OVERLAP = 0.9
_CACHED_WORDS = 200_000
_LONGEST_PIECE = 64
# Byte-level BPE writes a visible byte of Latin-1 as itself, and numbers the others from 256.
_UNSEEN = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _UNSEEN.index(b) if b in _UNSEEN else b): b for b in range(256)}


class Subwords:
    """Whole words, and the base of the other kinds."""

    path: Path | None = None
    stored_as = ""
    """Its file's name in a prepared or exported folder."""

    def cut(self, line: str) -> list[str]:
        return line.split()

    def join(self, pieces: Iterable[str]) -> str:
        return " ".join(pieces)

    def fit(self, pieces: list[str], known: Container[str]) -> list[str]:
        """Cut each piece that a dictionary lacks into the fewest that it has, if there are such."""
        if all(map(known.__contains__, pieces)):
            return pieces
        return [part for piece in pieces for part in self._fewest(piece, known) or [piece]]

    def surface(self, piece: str) -> str:
        """The characters of the text that a piece stands for, without any space."""
        return piece

    def _parts(self, piece: str) -> Iterator[tuple[str, str]]:
        """Each way to write a piece as two."""
        return iter(())

    def _fewest(self, piece: str, known: Container[str]) -> list[str] | None:
        @cache
        def fewest(rest: str) -> list[str] | None:
            if rest in known:
                return [rest]
            ways = ((first, fewest(more)) for first, more in self._parts(rest) if first in known)
            return min(([first, *more] for first, more in ways if more), key=len, default=None)

        return fewest(piece) if len(piece) <= _LONGEST_PIECE else None

    def has_learnt(self, piece: str) -> bool:
        """Whether the piece is the model's own, and no character that it has passed through."""
        return False

    def score(self, piece: str) -> float:
        """Rate a piece the higher, the more frequent the model found it. Minus infinity is for a
        piece of which it says nothing."""
        return -math.inf

    def _is_telling(self, symbol: str) -> bool:
        """Whether only learning can have put this symbol into a dictionary."""
        return False

    def check_dictionary(self, symbols: Iterable[str]) -> None:
        telling = list(filter(self._is_telling, symbols))
        known = sum(map(self.has_learnt, telling))
        if known >= _DOUBTFUL_OVERLAP * len(telling):
            return
        share = 1 - known / len(telling)
        message = f"{share:.0%} of the dictionary's words are unknown to {self.path}"
        if known < _REFUSED_OVERLAP * len(telling):
            raise InputError(f"{message}; give the subword model that the dictionary was made with")
        logger.warning("%s; is it the subword model that the dictionary was made with?", message)


class _SpacedPieces(Subwords):
    """Pieces with `▁` for a space, and with bytes such as `<0xC3>`."""

    def join(self, pieces: Iterable[str]) -> str:
        return join_pieces(" ".join(pieces)).strip()

    def surface(self, piece: str) -> str:
        return "" if is_byte(piece) else piece.replace("▁", "")

    def _parts(self, piece: str) -> Iterator[tuple[str, str]]:
        ends = () if is_byte(piece) else range(len(piece) - 1, 0, -1)
        return ((piece[:end], piece[end:]) for end in ends)


class SentencePieces(_SpacedPieces):
    stored_as = SENTENCEPIECE

    def __init__(self, path: Path) -> None:
        self.path = path
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.load_from_serialized_proto(path.read_bytes())
        except RuntimeError:
            raise InputError(f"{path} is not a sentencepiece model") from None

    def cut(self, line: str) -> list[str]:
        return self._model.encode(line, out_type=str)

    def vocabulary(self) -> list[str]:
        """Every piece that text can be cut into."""
        model = self._model
        special = model.is_unknown, model.is_control, model.is_unused
        return [model.id_to_piece(i) for i in range(len(model)) if not any(f(i) for f in special)]

    def has_learnt(self, piece: str) -> bool:
        number = self._model.piece_to_id(piece)
        return number != self._model.unk_id() and not self._model.is_byte(number)

    def score(self, piece: str) -> float:
        """Give a unigram model's log-probability, or for BPE the negated number of the merge."""
        if not self.has_learnt(piece):
            return -math.inf
        return self._model.get_score(self._model.piece_to_id(piece))

    def _is_telling(self, symbol: str) -> bool:
        return symbol.startswith("▁") and len(symbol) > 2


class TokenizerJson(_SpacedPieces):
    """A tokenizer of Hugging Face's `tokenizers`. Text that spells a special token stays text."""

    stored_as = TOKENIZER_JSON

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ModuleNotFoundError:  # The extra that has it would bring PyTorch too.
            raise InputError(f"{path} needs tokenizers; run `pip install tokenizers`") from None
        try:
            self.path = path
            self._model = tokenizers.Tokenizer.from_file(str(path))
        except Exception:  # It raises no other kind.
            raise InputError(f"{path} is not a file of Hugging Face's tokenizers") from None
        self._model.encode_special_tokens = True
        self._model.no_truncation()
        self._model.no_padding()
        self._is_byte_level = isinstance(self._model.decoder, tokenizers.decoders.ByteLevel)

    def cut(self, line: str) -> list[str]:
        return list(map(self.symbol, self._model.encode(line, add_special_tokens=False).tokens))

    def symbol(self, token: str) -> str:
        """A token's name in a dictionary."""
        return _byte_level_symbol(token) if self._is_byte_level else token

    def score(self, piece: str) -> float:
        return self._scores.get(piece, -math.inf)

    @cached_property
    def _scores(self) -> dict[str, float]:
        """Read the scores that `SentencePieces.score` would give."""
        model = json.loads(self._model.to_str())["model"]
        if model["type"] == "Unigram":
            return {self.symbol(token): score for token, score in model["vocab"]}
        scores: dict[str, float] = {}
        for number, merge in enumerate(model.get("merges", [])):
            token = "".join(merge).replace(" ", "")  # A merge is a pair, or one string of both.
            scores.setdefault(self.symbol(token), -number)
        return scores


@cache
def _byte_level_symbol(token: str) -> str:
    """`Ġthe` becomes `▁the`. What is no printable text is spelt in bytes, as `<0xE2><0x80>`."""
    if not all(character in _BYTE_OF for character in token):
        return token
    data = bytes(map(_BYTE_OF.__getitem__, token))
    text = data.decode("utf-8", "surrogateescape")
    if text.isprintable() and "▁" not in text:
        return text.replace(" ", "▁")
    return "".join(f"<0x{byte:02X}>" for byte in data)


class MergeCodes(Subwords):
    """`@@` subwords. fastBPE's codes are those of subword-nmt 0.2, with a count on each line."""

    stored_as = CODES

    def __init__(self, path: Path) -> None:
        lines = path.read_text("utf-8-sig", "replace").rstrip().split("\n")
        header = [lines.pop(0)] if lines[0].startswith("#version:") else []
        merges = [line.strip(" ").split(" ") for line in lines]
        if not merges or {len(merge) for merge in merges} not in ({2}, {3}):
            raise InputError(f"{path} holds no BPE codes, which are two subwords a line")
        header = ["#version: 0.2"] if len(merges[0]) == 3 else header
        codes = io.StringIO("\n".join([*header, *(" ".join(merge[:2]) for merge in merges)]))
        self.path = path
        self._model = require("subword_nmt.apply_bpe").BPE(codes)
        self._learnt = {"".join(merge[:2]).removesuffix("</w>") for merge in merges}

    def cut(self, line: str) -> list[str]:
        if len(self._model.cache) > _CACHED_WORDS:
            self._model.cache = {}
        return self._model.segment_tokens(line.split())

    def join(self, pieces: Iterable[str]) -> str:
        return f"{' '.join(pieces)} ".replace("@@ ", "").rstrip()

    def surface(self, piece: str) -> str:
        return piece.removesuffix("@@")

    def _parts(self, piece: str) -> Iterator[tuple[str, str]]:
        ends = range(len(self.surface(piece)) - 1, 0, -1)
        return ((f"{piece[:end]}@@", piece[end:]) for end in ends)

    def has_learnt(self, piece: str) -> bool:
        return piece.removesuffix("@@") in self._learnt

    def _is_telling(self, symbol: str) -> bool:
        return (
            symbol.removesuffix("@@").lstrip("▁").isalpha() and len(symbol.removesuffix("@@")) > 1
        )
