"""A Hugging Face translator's tokens as fairseq's dictionaries, with the files that cut text."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from fairseq.data import Dictionary
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.hf.translators.weights import BY_TEXT, NO_ID
from fairseq_ext.tokenization.subwords import (
    SENTENCEPIECE,
    TARGET_SENTENCEPIECE,
    TOKENIZER_JSON,
    TokenizerJson,
)

_START = "<start>"
"""Marian's decoder starts from its padding symbol, which fairseq's would not attend to."""


class Side(NamedTuple):
    """The vocabulary of the source or of the target."""

    dictionary: Dictionary
    ids: Tensor
    """[dictionary] the model's own id of each symbol, or `NO_ID` where it has none."""

    def join_symbols(self, ids: list[int]) -> str:
        """Return the symbols of some of the model's own ids, with commas between them."""
        known_ids = self.ids.tolist()
        symbols = []
        for own_id in ids:
            if own_id not in known_ids:
                raise InputError(f"the model has no embedding for its tokenizer's token {own_id}")
            symbols.append(self.dictionary[known_ids.index(own_id)])
        return ",".join(symbols)


class Sides(NamedTuple):
    source: Side
    target: Side


def write_vocabulary(translator: EncoderDecoder, folder: Path) -> Sides:
    """Write the subword models and the two dictionaries."""
    tokenizer = translator.tokenizer
    model = translator.model
    symbol_of = _write_subword_models(translator, folder)

    language_tokens = getattr(tokenizer, "lang_token_to_id", {})  # M2M100 keeps them apart.
    source_tokens = tokenizer.get_vocab() | language_tokens
    has_two_vocabularies = getattr(tokenizer, "separate_vocabs", False)
    target_tokens = tokenizer.target_encoder if has_two_vocabularies else source_tokens
    source_embeddings = model.get_encoder().embed_tokens.num_embeddings
    target_embeddings = model.get_decoder().embed_tokens.num_embeddings
    source = _build_side(translator, source_tokens, source_embeddings, symbol_of)
    target = _build_side(translator, target_tokens, target_embeddings, symbol_of)

    source.dictionary.save(str(folder / f"dict.{translator.direction.source_lang}.txt"))
    target.dictionary.save(str(folder / f"dict.{translator.direction.target_lang}.txt"))
    return Sides(source, target)


def _write_subword_models(translator: EncoderDecoder, folder: Path) -> Callable[[str], str]:
    """Write the files that cut text, and return the function from a token to its symbol."""
    tokenizer = translator.tokenizer
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_JSON), pretty=False)
        return TokenizerJson(folder / TOKENIZER_JSON).symbol

    if getattr(tokenizer, "spm_files", None):  # Marian has a model for each language.
        files = tokenizer.spm_files
    else:
        files = [getattr(tokenizer, "spm_file", None)]
    if not all(files):
        kind = type(tokenizer).__name__
        raise InputError(f"'{translator.name}' has a {kind}, which cannot be converted; {BY_TEXT}")
    for file, name in zip(files, (SENTENCEPIECE, TARGET_SENTENCEPIECE), strict=False):
        shutil.copyfile(file, folder / name)
    return lambda token: token


def _build_side(
    translator: EncoderDecoder,
    token_ids: dict[str, int],
    embedding_count: int,
    symbol_of: Callable[[str], str],
) -> Side:
    """Make a dictionary of a model's tokens, in the order of their ids.

    Left out are tokens without an embedding, those with white space, which no line has, and
    padding, unless the decoder starts from it.
    """
    tokenizer = translator.tokenizer
    dictionary = Dictionary()
    special_symbols = {
        tokenizer.bos_token: dictionary.bos_word,
        tokenizer.eos_token: dictionary.eos_word,
        tokenizer.unk_token: dictionary.unk_word,
        tokenizer.pad_token: _START,
    }
    id_of_symbol: dict[str, int] = {}
    for token, own_id in sorted(token_ids.items(), key=lambda item: item[1]):
        symbol = special_symbols.get(token) or symbol_of(token)
        is_mere_padding = token == tokenizer.pad_token and own_id not in translator.start_tokens
        has_white_space = symbol.split() != [symbol]
        if is_mere_padding or has_white_space or own_id >= embedding_count:
            continue
        if symbol not in id_of_symbol:
            id_of_symbol[symbol] = own_id
            dictionary.add_symbol(symbol)
    ids = [id_of_symbol.get(symbol, NO_ID) for symbol in dictionary.symbols]
    return Side(dictionary, torch.tensor(ids))
