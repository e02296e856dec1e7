"""`Translator`: raw text in, raw text out, with an export or a checkpoint.

The path of a sentence has three stations:

1. `Translator._translate_lines` reads a window of lines, and has them cut into sentences.
2. `Pipeline.translate_lines` sends those to the search, and again whichever has lost something.
3. `Search.best` makes batches, and runs each through the stages of its engine.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.text import check_text, read_ahead
from fairseq_ext.runtime.forking import delaying_forks
from fairseq_ext.runtime.onnx.exported import load_export
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.text.pipeline import LineDetails, Part, Pipeline, sentences_of
from fairseq_ext.tokenization.tokenizer import TokenizerConfig

if TYPE_CHECKING:
    import torch

_Path = str | PathLike[str]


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
        decoding: flags of `fairseq-generate`, such as `verify=2` or `npd_samples=10`. They
            override an export's own settings. A checkpoint also takes those that say how its text
            was cut, such as `tokenizer="moses"` and `bpe_codes="codes"`, in place of
            `sentencepiece.model`.
    """

    @delaying_forks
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
        tokenizer_config = _pop_tokenizer_config(decoding)
        if path is None:
            _refuse_checkpoint_options(teacher, teacher_dict, tokenizer_config, device, dtype)
            tokenizer, search = load_export(Path(folder), decoding)
        else:
            options = Decoding(**decoding)
            tokenizer, search = require("fairseq_ext.nat.engines.choice").load_search(
                folder=Path(folder),
                path=Path(path),
                teacher=Path(teacher) if teacher else None,
                teacher_dict=Path(teacher_dict) if teacher_dict else None,
                device=device,
                dtype=dtype,
                decoding=options,
                tokenizer_config=tokenizer_config,
            )
        self._tokenizer = tokenizer
        self._search = search
        self._pipeline = Pipeline(tokenizer, search, split)

    def translate(
        self, lines: Iterable[str], *, max_tokens: int = 2048, workers: int = 1
    ) -> list[str]:
        """Return one translation for each line, in order. `stream` has the details."""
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
        for parts in self._translate_lines(lines, max_tokens, buffer_size, workers):
            with delaying_forks:
                translation = self._pipeline.write_line(parts)
            yield translation

    def details(
        self,
        lines: Iterable[str],
        *,
        max_tokens: int = 2048,
        buffer_size: int = 2000,
        workers: int = 1,
    ) -> Iterator[LineDetails]:
        """Yield each line's translation, and its sentences with their scores and word alignments.

        That is what `--json` prints. The arguments are those of `stream`.
        """
        for parts in self._translate_lines(lines, max_tokens, buffer_size, workers):
            with delaying_forks:
                details = self._pipeline.describe_line(parts)
            yield details

    def _translate_lines(
        self, lines: Iterable[str], max_tokens: int, buffer_size: int, workers: int
    ) -> Iterator[list[Part]]:
        """Yield each line as its translated sentences and the text around them."""
        if isinstance(lines, str):
            raise InputError("give a list of lines, not one string")
        if min(max_tokens, buffer_size, workers) < 1:
            raise InputError("max_tokens, buffer_size and workers must be at least 1")
        lines_done = 0
        for window in read_ahead(lines, buffer_size, self._parse_line):
            subwords = [sentence.source.cut for sentence in sentences_of(window)]
            self._tokenizer.check_unknown_share(
                subwords, _name_lines(lines_done + 1, lines_done + len(window))
            )
            with delaying_forks:
                translated = self._pipeline.translate_lines(window, max_tokens, workers)
            yield from translated
            lines_done += len(window)

    def _parse_line(self, line: str, number: int) -> list[Part]:
        with delaying_forks:
            check_text(line, f"line {number}")
            return self._pipeline.parse_line(line)


def _name_lines(first: int, last: int) -> str:
    return f"lines {first} to {last}" if last > first else f"line {last}"


def _pop_tokenizer_config(options: dict[str, Any]) -> TokenizerConfig:
    """Take the options that say how text is cut out of `options`."""
    given = {}
    for option in fields(TokenizerConfig):
        if option.name in options:
            given[option.name] = options.pop(option.name)
    return TokenizerConfig(**given)


def _refuse_checkpoint_options(
    teacher: _Path | None,
    teacher_dict: _Path | None,
    tokenizer_config: TokenizerConfig,
    device: "str | torch.device",
    dtype: "torch.dtype | None",
) -> None:
    """Raise an `InputError` for an argument that an exported model cannot follow."""
    if teacher or teacher_dict:
        raise InputError(
            "--teacher goes with the --path of a checkpoint; an exported model has the teacher "
            "that it was exported with"
        )
    if tokenizer_config != TokenizerConfig():
        raise InputError(
            "an exported model cuts text as it was told at its export; give --tokenizer, --bpe "
            "and their like to `fairseq-ext export`"
        )
    # These are compared as text, since torch may not be installed.
    if str(device) != "cpu" or str(dtype) not in ("None", "torch.float32"):
        raise InputError(
            "an exported model runs on the CPU, in the --precision that it was exported with; "
            "for another device or --fp16, give the --path of a checkpoint"
        )
