"""A language model's `data-bin`: its token stream, and the way from tokens back to text."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.data.storage import Rows, has_rows, read_rows
from fairseq_ext.data.vocabularies import load_dictionary
from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.tokenization.joining import join_subwords, subword_scheme

TOKENIZER = "tokenizer"
"""The subfolder in which `import-hf` keeps the Hugging Face tokenizer."""


class TextFolder:
    """A folder from `fairseq-preprocess --only-source`, or that `import-hf` made of a GPT-2."""

    def __init__(self, path: Path) -> None:
        if not (path / "dict.txt").is_file():
            raise InputError(
                f"{path} has no dict.txt; make the folder with `fairseq-preprocess --only-source` "
                "or `fairseq-ext import-hf`"
            )
        self.path = path
        self.dictionary = load_dictionary(path / "dict.txt")

    def rows(self, split: str) -> Rows:
        if not has_rows(self.path / split):
            raise InputError(f"{self.path} has no split named '{split}'; choose one with --split")
        return read_rows(self.path / split, self.dictionary)

    def stream(self, split: str) -> Tensor:
        """Join all the split's lines into one tensor: [tokens]."""
        rows = self.rows(split)
        return torch.cat([rows[i] for i in range(len(rows))])

    @cached_property
    def tokenizer(self) -> Any:
        """The Hugging Face tokenizer, if the folder was made with one."""
        if not (self.path / TOKENIZER).is_dir():
            return None
        transformers = require("transformers", "hf")
        return transformers.AutoTokenizer.from_pretrained(self.path / TOKENIZER)

    @cached_property
    def _scheme(self) -> str | None:
        return subword_scheme(self.dictionary.symbols)

    @property
    def has_subwords(self) -> bool:
        return bool(self.tokenizer or self._scheme)

    def text(self, tokens: Sequence[int]) -> str:
        """Turn tokens into plain text, which starts with a space if they start a new word."""
        symbols = [self.dictionary[token] for token in tokens]
        eos = self.dictionary.eos_word
        line_end = self.tokenizer.eos_token if self.tokenizer else "\n"
        symbols = [line_end if symbol == eos else symbol for symbol in symbols]
        if self.tokenizer:
            return self.tokenizer.convert_tokens_to_string(symbols)
        return join_subwords(symbols, self._scheme)
