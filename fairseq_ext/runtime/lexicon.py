"""Between raw text and token ids, without fairseq."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import sentencepiece

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line
from fairseq_ext.runtime.engine import EOS, UNK

SENTENCEPIECE = "sentencepiece.model"


def load_sentencepiece(path: Path) -> sentencepiece.SentencePieceProcessor:
    model = sentencepiece.SentencePieceProcessor()
    try:
        model.load_from_serialized_proto(path.read_bytes())
    except RuntimeError:
        raise InputError(f"{path} is not a sentencepiece model") from None
    return model


def encode(indices: Mapping[str, int], tokens: Iterable[str]) -> list[int]:
    """The tokens' ids and end-of-sentence. Text that spells a special symbol counts as unknown."""
    return [*(max(indices.get(token, UNK), UNK) for token in tokens), EOS]


class Lexicon:
    """A subword model, and the symbols of the two dictionaries in their order."""

    def __init__(self, subwords: Path, source: list[str], target: list[str]) -> None:
        self.subwords, self.source, self.target = subwords, source, target
        self._pieces = load_sentencepiece(subwords)
        self._indices = {symbol: index for index, symbol in enumerate(source)}

    def cut(self, line: str) -> list[str]:
        return self._pieces.encode(clean_line(line), out_type=str)

    def encode(self, pieces: Iterable[str]) -> list[int]:
        return encode(self._indices, pieces)

    def text(self, tokens: Iterable[int]) -> str:
        """Target ids as a sentence, as fairseq's `--post-process sentencepiece` joins them."""
        pieces = (self.target[token] for token in tokens if token >= UNK)
        return "".join(pieces).replace("▁", " ").strip()
