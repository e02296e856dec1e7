"""Respelling a source for a Hugging Face translator that teaches by its text alone."""

from pathlib import Path
from typing import Any

from fairseq_ext.runtime.text.source import SourceReader
from fairseq_ext.tokenization.subwords import SentencePieces, Subwords
from fairseq_ext.tokenization.tokenizer import Tokenizer

_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
# A student with subwords of its own reads these signs, and would learn to drop them if its teacher
# never saw any.
_SUBSTITUTES = {
    **dict.fromkeys(("« ", " »", "«", "»"), '"'),
    **dict.fromkeys("‹›´`′", "'"),
    **dict.fromkeys("‒–—―−", "-"),
    "…": "...",
}


class _OwnSubwords(Subwords):
    """Cuts text with a tokenizer of `transformers`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._symbols = {number: token for token, number in tokenizer.get_vocab().items()}
        self._symbols.pop(tokenizer.unk_token_id, None)
        files = getattr(tokenizer, "spm_files", None)  # Marian's ids may be in any order.
        self._scored = SentencePieces(Path(files[0])) if files else Subwords()

    def cut(self, line: str) -> list[str]:
        ids = self._tokenizer(line, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._symbols.get(number, "<unk>") for number in ids]

    def vocabulary(self) -> list[str]:
        """List the tokens in the order of their ids."""
        return [self._symbols[number] for number in sorted(self._symbols)]

    def score(self, piece: str) -> float:
        return self._scored.score(piece)


class TextReader:
    """Reads text as `translate` does, by what a tokenizer of `transformers` knows."""

    def __init__(self, tokenizer: Any, languages: tuple[str, str]) -> None:
        subwords = _OwnSubwords(tokenizer)
        ours = Tokenizer(subwords, [*_SPECIAL, *subwords.vocabulary()], [], languages)
        self._reader = SourceReader(ours)
        self._substitutes = {
            sign: plain
            for sign, plain in _SUBSTITUTES.items()
            if ours.knows(plain) and not ours.knows(f"a{sign}a")
        }

    def respell(self, text: str) -> str:
        """Spell a source for the model. A sign that it lacks gives way to a plainer one, or goes.

        A word that it cannot read stays.
        """
        for sign, plain in self._substitutes.items():
            text = text.replace(sign, plain)
        return self._reader.read_paired(text).spelled
