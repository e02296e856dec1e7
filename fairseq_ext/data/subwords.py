"""Cutting text into the subwords of a prepared folder."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fairseq.data import Dictionary

from fairseq_ext.data import subword_learner
from fairseq_ext.errors import InputError


def train_sentencepiece(lines: Iterable[str], vocab_size: int, with_bytes: bool = False) -> bytes:
    """A BPE model of at most `vocab_size` pieces, which changes no character of a clean line.

    `with_bytes`, the rarest characters get no piece, and are spelt in bytes.
    """
    command = [sys.executable, subword_learner.__file__, str(vocab_size), *["bytes"] * with_bytes]
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        log = Path(scratch, "log")
        with model.open("wb") as output, log.open("wb") as errors:
            streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": errors}
            learner = subprocess.Popen(command, cwd=scratch, **streams)  # type: ignore[call-overload]
        try:
            with suppress(BrokenPipeError), learner.stdin:  # Its log then says why it has ended.
                learner.stdin.writelines(f"{line}\n".encode() for line in lines)
            if learner.wait() == 0:
                return model.read_bytes()
        finally:
            learner.kill()
            learner.wait()
        said = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
    if needed := re.search(r"required_chars\. \d+ vs (\d+)", said):
        raise InputError(
            f"--vocab-size {vocab_size} has no room for the text's distinct characters; they alone "
            f"need {needed[1]}, so give well over that"
        )
    cause = said or f"the learner was stopped by signal {-learner.returncode}; is memory short?"
    raise InputError(f"cannot learn --vocab-size {vocab_size} subwords from this text: {cause}")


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
