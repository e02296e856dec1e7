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
from fairseq_ext.tokenization.joining import is_byte, join_sentencepiece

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
_LONGEST_SPLIT = 64
"""The characters of the longest unknown subword that is split into known ones."""


class Subwords:
    """Whole words, and the base of the other kinds."""

    path: Path | None = None
    stored_as = ""
    """Its file's name in a prepared or exported folder."""

    def cut(self, line: str) -> list[str]:
        return line.split()

    def join(self, subwords: Iterable[str]) -> str:
        return " ".join(subwords)

    def surface(self, subword: str) -> str:
        """Return the characters of the text that a subword stands for, without any space."""
        return subword

    def has_learnt(self, subword: str) -> bool:
        """Tell whether a subword is the model's own, and no character that it passed through."""
        return False

    def score(self, subword: str) -> float:
        """Rate a subword the higher, the more frequent the model found it.

        Minus infinity is for a subword of which it says nothing.
        """
        return -math.inf

    def split_unknown(self, subwords: list[str], known: Container[str]) -> list[str]:
        """Split each subword that a dictionary lacks into the fewest that it has, if any do."""
        if all(map(known.__contains__, subwords)):  # The usual case, without a loop in Python.
            return subwords
        result: list[str] = []
        for subword in subwords:
            parts = self._split_into_known(subword, known)
            if parts is None:
                result.append(subword)
            else:
                result += parts
        return result

    def _split_into_known(self, subword: str, known: Container[str]) -> list[str] | None:
        """Write a subword as the fewest known ones, or return None if that cannot be done."""
        if subword in known:
            return [subword]
        if len(subword) > _LONGEST_SPLIT:
            return None

        @cache
        def shortest_split(rest: str) -> list[str] | None:
            if rest in known:
                return [rest]
            splits = []
            for head, tail in self._splits_in_two(rest):
                if head not in known:
                    continue
                if tail_parts := shortest_split(tail):
                    splits.append([head, *tail_parts])
            return min(splits, key=len, default=None)

        return shortest_split(subword)

    def _splits_in_two(self, subword: str) -> Iterator[tuple[str, str]]:
        """Yield each way to write a subword as two, from the longest head to the shortest."""
        return iter(())

    def check_dictionary(self, symbols: Iterable[str]) -> None:
        """Refuse a dictionary that was made with another subword model, or warn if it may be."""
        telling = [symbol for symbol in symbols if self._must_be_learnt(symbol)]
        learnt = sum(self.has_learnt(symbol) for symbol in telling)
        if learnt >= _DOUBTFUL_OVERLAP * len(telling):
            return
        unknown_share = 1 - learnt / len(telling)
        message = f"{unknown_share:.0%} of the dictionary's words are unknown to {self.path}"
        if learnt < _REFUSED_OVERLAP * len(telling):
            raise InputError(f"{message}; give the subword model that the dictionary was made with")
        logger.warning("%s; is it the subword model that the dictionary was made with?", message)

    def _must_be_learnt(self, symbol: str) -> bool:
        """Tell whether only a subword model's learning can have put a symbol into a dictionary."""
        return False


class _SpacedSubwords(Subwords):
    """Subwords with `▁` for a space, and with bytes such as `<0xC3>`."""

    def join(self, subwords: Iterable[str]) -> str:
        return join_sentencepiece(" ".join(subwords)).strip()

    def surface(self, subword: str) -> str:
        return "" if is_byte(subword) else subword.replace("▁", "")

    def _splits_in_two(self, subword: str) -> Iterator[tuple[str, str]]:
        if is_byte(subword):
            return
        for end in reversed(range(1, len(subword))):
            yield subword[:end], subword[end:]


class SentencePieces(_SpacedSubwords):
    """A model of the sentencepiece library."""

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
        """List every subword that text can be cut into."""
        model = self._model
        subwords = []
        for index in range(len(model)):
            if not (model.is_unknown(index) or model.is_control(index) or model.is_unused(index)):
                subwords.append(model.id_to_piece(index))
        return subwords

    def has_learnt(self, subword: str) -> bool:
        index = self._model.piece_to_id(subword)
        return index != self._model.unk_id() and not self._model.is_byte(index)

    def score(self, subword: str) -> float:
        """Give a unigram model's log-probability, or for BPE the negated number of the merge."""
        if not self.has_learnt(subword):
            return -math.inf
        return self._model.get_score(self._model.piece_to_id(subword))

    def _must_be_learnt(self, symbol: str) -> bool:
        return symbol.startswith("▁") and len(symbol) > 2


class TokenizerJson(_SpacedSubwords):
    """A tokenizer of Hugging Face's `tokenizers`. Text that spells a special token stays text."""

    stored_as = TOKENIZER_JSON

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ModuleNotFoundError:  # The extra that has it would bring PyTorch too.
            raise InputError(f"{path} needs tokenizers; run `pip install tokenizers`") from None
        self.path = path
        try:
            self._model = tokenizers.Tokenizer.from_file(str(path))
        except Exception:  # It raises no other kind.
            raise InputError(f"{path} is not a file of Hugging Face's tokenizers") from None
        self._model.encode_special_tokens = True
        self._model.no_truncation()
        self._model.no_padding()
        self._is_byte_level = isinstance(self._model.decoder, tokenizers.decoders.ByteLevel)

    def cut(self, line: str) -> list[str]:
        tokens = self._model.encode(line, add_special_tokens=False).tokens
        return [self.symbol(token) for token in tokens]

    def symbol(self, token: str) -> str:
        """Return the name that a token has in a dictionary."""
        return _byte_level_symbol(token) if self._is_byte_level else token

    def score(self, subword: str) -> float:
        return self._scores.get(subword, -math.inf)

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


def _byte_level_alphabet() -> dict[str, int]:
    """Map each character of byte-level BPE to its byte.

    A visible byte of Latin-1 is written as itself, and the others are numbered from 256.
    """
    alphabet = {}
    spare_code = 256
    for byte in range(256):
        character = chr(byte)
        if character == " " or not character.isprintable():
            character = chr(spare_code)
            spare_code += 1
        alphabet[character] = byte
    return alphabet


_BYTE_OF = _byte_level_alphabet()


@cache
def _byte_level_symbol(token: str) -> str:
    """Turn `Ġthe` into `▁the`. What is no printable text is spelt in bytes, as `<0xE2><0x80>`."""
    if not all(character in _BYTE_OF for character in token):
        return token
    data = bytes(_BYTE_OF[character] for character in token)
    text = data.decode("utf-8", "surrogateescape")
    if text.isprintable() and "▁" not in text:
        return text.replace(" ", "▁")
    return "".join(f"<0x{byte:02X}>" for byte in data)


class MergeCodes(Subwords):
    """`@@` subwords. fastBPE's codes are those of subword-nmt 0.2, with a count on each line."""

    stored_as = CODES

    def __init__(self, path: Path) -> None:
        lines = path.read_text("utf-8-sig", "replace").rstrip().split("\n")
        header = []
        if lines[0].startswith("#version:"):
            header = [lines.pop(0)]
        rows = [line.strip(" ").split(" ") for line in lines]
        widths = {len(row) for row in rows}
        if widths == {3}:  # fastBPE's
            header = ["#version: 0.2"]
        elif widths != {2}:
            raise InputError(f"{path} holds no BPE codes, which are two subwords a line")
        merges = [row[:2] for row in rows]

        codes = header + [f"{left} {right}" for left, right in merges]
        self.path = path
        self._model = require("subword_nmt.apply_bpe").BPE(io.StringIO("\n".join(codes)))
        self._learnt = {(left + right).removesuffix("</w>") for left, right in merges}

    def cut(self, line: str) -> list[str]:
        if len(self._model.cache) > _CACHED_WORDS:
            self._model.cache = {}
        return self._model.segment_tokens(line.split())

    def join(self, subwords: Iterable[str]) -> str:
        line = " ".join(subwords) + " "  # So that a last `@@` goes too.
        return line.replace("@@ ", "").rstrip()

    def surface(self, subword: str) -> str:
        return subword.removesuffix("@@")

    def has_learnt(self, subword: str) -> bool:
        return subword.removesuffix("@@") in self._learnt

    def _splits_in_two(self, subword: str) -> Iterator[tuple[str, str]]:
        for end in reversed(range(1, len(self.surface(subword)))):
            yield f"{subword[:end]}@@", subword[end:]

    def _must_be_learnt(self, symbol: str) -> bool:
        surface = self.surface(symbol)
        return len(surface) > 1 and surface.lstrip("▁").isalpha()
