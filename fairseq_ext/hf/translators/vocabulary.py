"""A Hugging Face translator's tokens as fairseq's dictionaries, with the files that cut text."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fairseq.data import Dictionary
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.hf.translators.weights import BY_TEXT
from fairseq_ext.tokenization.subwords import (
    SENTENCEPIECE,
    TARGET_SENTENCEPIECE,
    TOKENIZER_JSON,
    TokenizerJson,
)

_START = "<start>"
"""Marian's decoder starts from its padding symbol, which fairseq's would not attend to."""


class Side(NamedTuple):
    dictionary: Dictionary
    ids: Tensor
    """[dictionary] the model's own id of each symbol, or -1 where it has none."""

    def symbols(self, ids: list[int]) -> str:
        """Of the model's own ids, as a `Frame` names them."""
        own = self.ids.tolist()
        if missing := [number for number in ids if number not in own]:
            raise InputError(f"the model has no embedding for its tokenizer's token {missing[0]}")
        return ",".join(self.dictionary[own.index(number)] for number in ids)


def write_vocabulary(translator: EncoderDecoder, folder: Path) -> list[Side]:
    """Write the subword models and the two dictionaries."""
    tokenizer = translator.tokenizer
    model = translator.model
    symbol = _write_subwords(translator, folder)
    source = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})  # M2M100's.
    target = tokenizer.target_encoder if getattr(tokenizer, "separate_vocabs", False) else source
    stacks = model.get_encoder(), model.get_decoder()
    sizes = [stack.embed_tokens.num_embeddings for stack in stacks]
    sides = [_side(translator, *own, symbol) for own in zip((source, target), sizes, strict=True)]
    for lang, side in zip(translator.direction[:2], sides, strict=True):
        side.dictionary.save(str(folder / f"dict.{lang}.txt"))
    return sides


def _write_subwords(translator: EncoderDecoder, folder: Path) -> Callable[[str], str]:
    """The result gives each token's name in a dictionary."""
    tokenizer: Any = translator.tokenizer
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_JSON), pretty=False)
        return TokenizerJson(folder / TOKENIZER_JSON).symbol
    files = getattr(tokenizer, "spm_files", None) or [getattr(tokenizer, "spm_file", None)]
    if not all(files):
        kind = type(tokenizer).__name__
        raise InputError(f"'{translator.name}' has a {kind}, which cannot be converted; {BY_TEXT}")
    for file, name in zip(files, (SENTENCEPIECE, TARGET_SENTENCEPIECE), strict=False):
        shutil.copyfile(file, folder / name)
    return str


def _side(
    translator: EncoderDecoder, tokens: dict[str, int], size: int, symbol: Callable[[str], str]
) -> Side:
    """Left out are tokens without an embedding, and those with white space, which no line has."""
    tokenizer = translator.tokenizer
    dictionary = Dictionary()
    special = {
        tokenizer.bos_token: dictionary.bos_word,
        tokenizer.eos_token: dictionary.eos_word,
        tokenizer.unk_token: dictionary.unk_word,
        tokenizer.pad_token: _START,
    }
    ids: dict[str, int] = {}
    for token, number in sorted(tokens.items(), key=lambda item: item[1]):
        name = special.get(token) or symbol(token)
        is_idle = token == tokenizer.pad_token and number not in translator.start
        if number < size and name.split() == [name] and name not in ids and not is_idle:
            ids[name] = number
            dictionary.add_symbol(name)
    return Side(dictionary, torch.tensor([ids.get(name, -1) for name in dictionary.symbols]))
