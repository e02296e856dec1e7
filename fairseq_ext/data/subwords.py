"""Cutting text into the subwords of a prepared folder."""

import io
from collections.abc import Iterable, Iterator

import sentencepiece
from fairseq.data import Dictionary

from fairseq_ext.errors import InputError

_MAX_TRAINING_LINES = 2_000_000


def train_sentencepiece(lines: Iterator[str], vocab_size: int) -> bytes:
    """A BPE model of at most `vocab_size` pieces."""
    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(1)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            input_sentence_size=_MAX_TRAINING_LINES,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise InputError(f"cannot learn {vocab_size} subwords from this text: {error}") from None
    return model.getvalue()


class MarkedSubwords:
    """Cuts words into `@@` subwords without the BPE codes, which a `data-bin` does not hold.

    BPE always cuts a word the same way, so a word of the given sentences is cut as it is there.
    Any other is cut into the dictionary's longest pieces.
    """

    def __init__(self, dictionary: Dictionary, sentences: Iterable[list[int]]) -> None:
        self._dictionary = dictionary
        self._cuts: dict[str, list[str]] = {}
        for sentence in sentences:
            pieces = []
            for token in sentence:
                pieces.append(dictionary[token])
                if not pieces[-1].endswith("@@"):
                    word = "".join(piece[:-2] for piece in pieces[:-1]) + pieces[-1]
                    self._cuts.setdefault(word, pieces)
                    pieces = []

    def cut(self, line: str) -> list[str]:
        return [
            piece for word in line.split() for piece in self._cuts.get(word) or self._guess(word)
        ]

    def _guess(self, word: str) -> list[str]:
        pieces = []
        while word not in self._dictionary:
            ends = range(len(word) - 1, 0, -1)
            end = next((end for end in ends if f"{word[:end]}@@" in self._dictionary), None)
            if end is None:
                break
            pieces.append(f"{word[:end]}@@")
            word = word[end:]
        return [*pieces, word]
