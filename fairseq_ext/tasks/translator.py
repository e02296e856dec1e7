"""Raw text in, raw text out."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.data.dictionaries import encode
from fairseq_ext.data.subwords import load_sentencepiece
from fairseq_ext.data.text import clean_line
from fairseq_ext.data.vocabularies import SENTENCEPIECE, Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.generators.batching import search, translate_rows
from fairseq_ext.generators.decoding import Decoding, build_generator, check_teacher
from fairseq_ext.models.device import Placement
from fairseq_ext.tasks.student_loading import load_student, read_student
from fairseq_ext.tasks.teacher_loading import load_teacher

logger = logging.getLogger(__name__)

_Path = str | PathLike[str]


class Translator:
    """Translates with a `nat_fertility` checkpoint.

    Args:
        folder: holds `sentencepiece.model`, and `dict.txt` or each language's `dict.LANG.txt`.
        path: the student's checkpoint.
        teacher: a stock Transformer's checkpoint, for noisy parallel decoding.
        teacher_dict: its dictionary, if that is neither beside it nor in its data folder.
        decoding: flags of `fairseq-generate`, such as `npd_samples=10` or `nat_bf16=True`.
    """

    def __init__(
        self,
        folder: _Path,
        path: _Path,
        *,
        teacher: _Path | None = None,
        teacher_dict: _Path | None = None,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        **decoding: Any,
    ) -> None:
        settings = Decoding(**decoding)
        check_teacher(settings, teacher)
        checkpoint = read_student(Path(path))
        self._vocabularies = words = Vocabularies(Path(folder), *checkpoint.cfg.model.nat_languages)
        if not words.sentencepiece:
            raise InputError(
                f"raw text needs the subword model; copy it to {folder}/{SENTENCEPIECE}"
            )
        self._pieces = load_sentencepiece(words.sentencepiece)
        placement, ranker = Placement(torch.device(device), dtype), None
        self._model = load_student(checkpoint, words, placement, settings)
        if teacher and settings.npd_samples:
            ranker = load_teacher(
                Path(teacher), words, Path(teacher_dict) if teacher_dict else None
            )
        self._generator = build_generator(settings, self._model, ranker)
        self._limit = self._model.encoder.max_positions()
        if ranker is not None:
            self._limit = min(self._limit, ranker.encoder.max_positions())

    def translate(
        self, lines: Iterable[str], *, max_tokens: int = 2048, workers: int = 1
    ) -> list[str]:
        """One translation for each line, in order. `stream` has the details."""
        return list(self.stream(lines, max_tokens=max_tokens, workers=workers))

    def stream(
        self,
        lines: Iterable[str],
        *,
        max_tokens: int = 2048,
        buffer_size: int = 2000,
        workers: int = 1,
    ) -> Iterator[str]:
        """Yield one translation for each line, in order, reading `buffer_size` lines ahead.

        Lines of like length share a batch of up to `max_tokens` subwords. An empty line gives an
        empty translation. So does, with a warning, a line that is too long for the model.
        `workers` batches are decoded at a time, each with as many threads as torch is set to.
        """
        if isinstance(lines, str):
            raise InputError("give a list of lines, not one string")
        if min(max_tokens, buffer_size, workers) < 1:
            raise InputError("max_tokens, buffer_size and workers must be at least 1")
        sources = (self._source(line, number) for number, line in enumerate(lines, 1))
        while window := list(islice(sources, buffer_size)):
            rows = translate_rows(self._generator, self._model, window, max_tokens, workers=workers)
            yield from map(self._vocabularies.target_text, rows)

    def _cut(self, line: str) -> list[str]:
        return self._pieces.encode(clean_line(line), out_type=str)

    def _source(self, line: str, number: int) -> Tensor:
        pieces = self._cut(line)
        if len(pieces) >= self._limit:
            logger.warning(
                "line %d is left untranslated: it has %d subwords, and the limit is %d; split it",
                number,
                len(pieces),
                self._limit - 1,
            )
            pieces = []
        return torch.tensor(encode(self._vocabularies.source_dictionary, pieces))


def explain(translator: Translator, line: str) -> tuple[list[str], list[dict[str, Any]]]:
    """A line's subwords, and its hypotheses with their `pieces` and `text`, best first."""
    pieces, words = translator._cut(line), translator._vocabularies
    if not 0 < len(pieces) < translator._limit:
        raise InputError(
            f"give a sentence of 1 to {translator._limit - 1} subwords, not {len(pieces)}"
        )
    (found,) = search(translator._generator, translator._model, [translator._source(line, 1)])
    for hypothesis in found:
        tokens = hypothesis["tokens"].tolist()
        hypothesis["pieces"] = [words.target_dictionary[token] for token in tokens]
        hypothesis["text"] = words.target_text(tokens)
    return pieces, found
