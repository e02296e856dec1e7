"""Raw text in, raw text out."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.read_ahead import read_ahead
from fairseq_ext.files.text import check_text
from fairseq_ext.runtime.batching import in_batches
from fairseq_ext.runtime.decoding import Decoding
from fairseq_ext.runtime.exported import open_export
from fairseq_ext.runtime.text.pipeline import Part, Pipeline, Sentence, SentenceDetails
from fairseq_ext.runtime.text.sentences import Kept
from fairseq_ext.runtime.tokenizer_config import TOKENIZER_OPTIONS, TokenizerConfig

if TYPE_CHECKING:
    import torch

_Path = str | PathLike[str]
_LINE_BREAK = re.compile(r"(\r?\n)")
_STRAY_BREAK = re.compile(r"[\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class LineDetails(TypedDict):
    translation: str
    sentences: list[SentenceDetails]


class Translator:
    """Translates with an exported model, or with a `nat_fertility` checkpoint.

    Args:
        folder: one from `fairseq-ext export`. With `path`, one that holds `sentencepiece.model`,
            and `dict.txt` or each language's `dict.LANG.txt`.
        path: the student's checkpoint. It and the four arguments below need PyTorch and fairseq.
        teacher: a stock Transformer's checkpoint, for noisy parallel decoding and `verify`.
        teacher_dict: its dictionary, if that is neither beside it nor in its data folder.
        device: where a checkpoint runs.
        dtype: a checkpoint's precision; by default `torch.float32`.
        split: whether a line may hold several sentences. `False` is `--no-split`.
        decoding: flags of `fairseq-generate`, such as `verify=3` or `npd_samples=10`. They
            override an export's own settings. A checkpoint also takes those that say how its text
            was cut, such as `tokenizer="moses"` and `bpe_codes="codes"`, in place of
            `sentencepiece.model`.
    """

    def __init__(
        self,
        folder: _Path,
        path: _Path | None = None,
        *,
        teacher: _Path | None = None,
        teacher_dict: _Path | None = None,
        device: "str | torch.device" = "cpu",
        dtype: "torch.dtype | None" = None,
        split: bool = True,
        **decoding: Any,
    ) -> None:
        tokenizer_config = TokenizerConfig(
            **{o.name: decoding.pop(o.name) for o in TOKENIZER_OPTIONS if o.name in decoding}
        )
        if path is not None:
            paths = (Path(given) if given else None for given in (teacher, teacher_dict))
            loading = require("fairseq_ext.nat.translator_loading")
            settings = device, dtype, Decoding(**decoding), tokenizer_config
            self._tokenizer, self._search = loading.open_checkpoint(
                Path(folder), Path(path), *paths, *settings
            )
        elif teacher or teacher_dict:
            raise InputError(
                "--teacher goes with the --path of a checkpoint; an exported model has the teacher "
                "that it was exported with"
            )
        elif tokenizer_config != TokenizerConfig():
            raise InputError(
                "an exported model cuts text as it was told at its export; give --tokenizer, --bpe "
                "and their like to `fairseq-ext export`"
            )
        elif str(device) != "cpu" or str(dtype) not in ("None", "torch.float32"):
            raise InputError(
                "an exported model runs on the CPU, in the --precision that it was exported with; "
                "for another device or --fp16, give the --path of a checkpoint"
            )
        else:
            self._tokenizer, self._search = open_export(Path(folder), decoding)
        self._pipeline = Pipeline(self._tokenizer, self._search, split)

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

        A line may hold several sentences, tags, placeholders and line breaks. Its own line ending
        is dropped. From an open pipe, each line is answered without waiting for the next.

        Sentences of like length share a batch of up to `max_tokens` subwords. `workers` batches are
        decoded at a time, each with the threads that `OMP_NUM_THREADS` sets.
        """
        write = self._pipeline.write
        for parts in self._translate(lines, max_tokens, buffer_size, workers):
            yield "".join(part if isinstance(part, Kept) else write(part) for part in parts)

    def details(
        self,
        lines: Iterable[str],
        *,
        max_tokens: int = 2048,
        buffer_size: int = 2000,
        workers: int = 1,
    ) -> Iterator[LineDetails]:
        """As `stream`, but yield what `--json` prints: each line's translation, and its sentences
        with their scores and word alignments."""
        for parts in self._translate(lines, max_tokens, buffer_size, workers):
            found = [p if isinstance(p, Kept) else self._pipeline.describe(p) for p in parts]
            yield {
                "translation": "".join(
                    p if isinstance(p, Kept) else p["translation"] for p in found
                ),
                "sentences": [part for part in found if not isinstance(part, Kept)],
            }

    def _translate(
        self, lines: Iterable[str], max_tokens: int, buffer_size: int, workers: int
    ) -> Iterator[list[Part]]:
        if isinstance(lines, str):
            raise InputError("give a list of lines, not one string")
        if min(max_tokens, buffer_size, workers) < 1:
            raise InputError("max_tokens, buffer_size and workers must be at least 1")
        best, group = self._search.best, self._search.source_width
        decode = partial(in_batches, best, max_tokens=max_tokens, workers=workers, group=group)
        end = 0
        for window in read_ahead(lines, buffer_size, self._parse):
            start, end = end + 1, end + len(window)
            cut = [p.source.cut for parts in window for p in parts if isinstance(p, Sentence)]
            self._tokenizer.check(cut, f"lines {start} to {end}" if end > start else f"line {end}")
            yield from self._pipeline.translate(window, decode)

    def _parse(self, text: str, number: int) -> list[Part]:
        check_text(text, f"line {number}")
        text = unicodedata.normalize("NFC", text.removeprefix("\ufeff").removesuffix("\n"))
        if text.isprintable():  # So it has no break of any kind.
            return self._pipeline.parse(text.rstrip(" "))
        parts: list[Part] = []
        for i, line in enumerate(_LINE_BREAK.split(text)):
            if i % 2:
                parts.append(Kept(line))
            else:  # A tab at the end is an empty column, unless the line is blank.
                line = _STRAY_BREAK.sub(" ", line)
                parts += self._pipeline.parse("" if line.isspace() else line.rstrip(" "))
        return parts
