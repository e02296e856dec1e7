"""A direction's dictionaries and subword model: all that decoding needs of a folder."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq_ext.data.dictionaries import find_dictionary, load_dictionary
from fairseq_ext.errors import InputError
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.tokenization.frequency import complete_counts
from fairseq_ext.tokenization.joining import subword_scheme
from fairseq_ext.tokenization.subwords import (
    SENTENCEPIECE,
    TARGET_SENTENCEPIECE,
    TOKENIZER_JSON,
    SentencePieces,
    Subwords,
)
from fairseq_ext.tokenization.tokenizer import Tokenizer, moses_mismatch


class Vocabularies:
    def __init__(
        self, path: Path, source_lang: str, target_lang: str, files: Sequence[Path] = ()
    ) -> None:
        """The two dictionaries' `files` are by default those of the folder `path`."""
        self.path = path
        self.source_lang = source_lang
        self.target_lang = target_lang
        self.files = list(files or map(self._find, (source_lang, target_lang)))
        self.source_dictionary, self.target_dictionary = map(load_dictionary, self.files)

    def _find(self, lang: str) -> Path:
        if not (file := find_dictionary([self.path], [lang])):
            raise InputError(
                f"{self.path} holds neither dict.{lang}.txt nor dict.txt; copy it there"
            )
        return file

    @property
    def subword_files(self) -> list[Path]:
        names = SENTENCEPIECE, TARGET_SENTENCEPIECE, TOKENIZER_JSON
        return [self.path / name for name in names if (self.path / name).is_file()]

    def tokenizer(self, config: TokenizerConfig | None = None) -> Tokenizer:
        config = config or TokenizerConfig()
        languages = (self.source_lang, self.target_lang)
        symbols = self.source_dictionary.symbols, self.target_dictionary.symbols
        subwords = self._subwords(config)[0]
        if config.tokenizer != "space" and (message := moses_mismatch(symbols[0], config)):
            raise InputError(message)
        return Tokenizer(subwords, *symbols, languages, config, self.source_dictionary.count)

    def target_tokenizer(self, config: TokenizerConfig | None = None) -> Tokenizer:
        """That of the other direction, which cuts text in the target language."""
        config = config or TokenizerConfig()
        languages = (self.target_lang, self.source_lang)
        symbols = self.target_dictionary.symbols, self.source_dictionary.symbols
        subwords = self._subwords(config)[1]
        return Tokenizer(subwords, *symbols, languages, config, self.target_dictionary.count)

    def complete_counts(self, config: TokenizerConfig | None = None) -> None:
        """Give dictionaries without real counts some that follow their tokens' frequency.

        A model that was built with them has no subword model to ask. No file is changed.
        """
        dictionaries = self.source_dictionary, self.target_dictionary
        models = self._subwords(config or TokenizerConfig())
        for dictionary, subwords in zip(dictionaries, models, strict=True):
            dictionary.count = complete_counts(dictionary.symbols, dictionary.count, subwords)

    def _subwords(self, config: TokenizerConfig) -> tuple[Subwords, Subwords]:
        """The source's and the target's, once they are known to suit the dictionaries."""
        source = config.subwords(self.path, self.subword_scheme)
        symbols = self.source_dictionary.symbols
        if not (self.path / TARGET_SENTENCEPIECE).is_file():
            source.check_dictionary(symbols)
            return source, source
        target = SentencePieces(self.path / TARGET_SENTENCEPIECE)
        own = (s for s in symbols if source.has_learnt(s) or not target.has_learnt(s))
        source.check_dictionary(own)
        return source, target

    @cached_property
    def subword_scheme(self) -> str | None:
        scheme = subword_scheme(self.target_dictionary.symbols)
        return scheme or ("sentencepiece" if self.subword_files else None)

    def target_text(self, tokens: Any, scheme: str | None = None, unknown: str = "<unk>") -> str:
        """Target ids as a sentence, with the subwords joined."""
        dictionary = self.target_dictionary
        return dictionary.string(
            tokens,
            scheme or self.subword_scheme,
            unk_string=unknown,
            extra_symbols_to_ignore=[dictionary.pad()],
        )
