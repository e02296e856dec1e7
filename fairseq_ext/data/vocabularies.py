"""A direction's dictionaries and subword model: all that decoding needs of a folder."""

from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq_ext.data.dictionaries import find_dictionary, load_dictionary
from fairseq_ext.errors import InputError
from fairseq_ext.pieces import subword_scheme
from fairseq_ext.runtime.subwords import SENTENCEPIECE
from fairseq_ext.runtime.tokenizer import Tokenizer, moses_mismatch
from fairseq_ext.runtime.tokenizer_config import TokenizerConfig


class Vocabularies:
    def __init__(self, path: Path, source_lang: str, target_lang: str) -> None:
        self.path, self.source_lang, self.target_lang = path, source_lang, target_lang
        dictionaries = []
        for lang in (source_lang, target_lang):
            if not (file := find_dictionary([path], [lang])):
                raise InputError(
                    f"{path} holds neither dict.{lang}.txt nor dict.txt; copy it there"
                )
            dictionaries.append(load_dictionary(file))
        self.source_dictionary, self.target_dictionary = dictionaries

    @property
    def sentencepiece(self) -> Path | None:
        model = self.path / SENTENCEPIECE
        return model if model.is_file() else None

    def tokenizer(self, config: TokenizerConfig | None = None) -> Tokenizer:
        config, languages = config or TokenizerConfig(), (self.source_lang, self.target_lang)
        symbols = self.source_dictionary.symbols, self.target_dictionary.symbols
        subwords = config.subwords(self.path, self.subword_scheme)
        if config.tokenizer != "space" and (message := moses_mismatch(symbols[0], config)):
            raise InputError(message)
        return Tokenizer(subwords, *symbols, languages, config)

    @cached_property
    def subword_scheme(self) -> str | None:
        scheme = subword_scheme(self.target_dictionary.symbols)
        return scheme or ("sentencepiece" if self.sentencepiece else None)

    def target_text(self, tokens: Any, scheme: str | None = None, unknown: str = "<unk>") -> str:
        """Target ids as a sentence, with the subwords joined."""
        dictionary = self.target_dictionary
        return dictionary.string(
            tokens,
            scheme or self.subword_scheme,
            unk_string=unknown,
            extra_symbols_to_ignore=[dictionary.pad()],
        )
