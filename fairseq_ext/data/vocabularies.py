"""A folder's dictionaries and subword model: all that decoding needs of it."""

import hashlib
import io
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fairseq import utils
from fairseq.data import Dictionary

from fairseq_ext.data.storage import Row
from fairseq_ext.errors import InputError
from fairseq_ext.tokenization.frequency import complete_counts
from fairseq_ext.tokenization.joining import subword_scheme
from fairseq_ext.tokenization.subwords import (
    SENTENCEPIECE,
    TARGET_SENTENCEPIECE,
    TOKENIZER_JSON,
    SentencePieces,
    Subwords,
)
from fairseq_ext.tokenization.tokenizer import Tokenizer, TokenizerConfig, moses_mismatch


def find_dictionary(places: list[Path], langs: list[str]) -> Path | None:
    """Find the first folder's dictionary that is for one of the languages, or is `dict.txt`."""
    names = [f"dict.{lang}.txt" for lang in langs]
    names.append("dict.txt")
    for place in places:
        for name in names:
            if (place / name).is_file():
                return place / name
    return None


def read_dictionary_text(path: Path) -> str:
    """Read a dictionary's file, with the `#fairseq:overwrite` marks that a `Dictionary` loses."""
    return path.read_text("utf-8-sig").rstrip()


def load_dictionary(path: Path) -> Dictionary:
    try:
        return Dictionary.load(io.StringIO(read_dictionary_text(path)))
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{path} is not a fairseq dictionary: {error}") from None


def digest_dictionary(dictionary: Dictionary) -> str:
    """Compute a digest of the symbols and their order. Counts play no part."""
    symbols = "\n".join(dictionary.symbols)
    return hashlib.sha256(symbols.encode()).hexdigest()


def check_shared_dictionaries(data: str) -> None:
    """Refuse the folders of DIR1:DIR2 if their dictionaries differ.

    fairseq reads the later folders with the first one's dictionaries.
    """
    first, *others = [Path(folder) for folder in utils.split_paths(data)]
    for other in others:
        for file in sorted(other.glob("dict*.txt")):
            langs = file.name.split(".")[1:-1]  # One for dict.LANG.txt, and none for dict.txt.
            used = find_dictionary([first], langs)
            if used and load_dictionary(used).symbols != load_dictionary(file).symbols:
                raise InputError(
                    f"{file} differs from {used}, so the two folders cannot be trained on "
                    "together; prepare both with the same --sentencepiece and --dict"
                )


def build_tokenizer(
    subwords: Subwords,
    source: Dictionary,
    target: Dictionary,
    languages: tuple[str, str],
    config: TokenizerConfig | None = None,
) -> Tokenizer:
    """Build the tokenizer that reads with the `source` dictionary and writes with the `target`."""
    return Tokenizer(subwords, source.symbols, target.symbols, languages, config, source.count)


class _SubwordModels(NamedTuple):
    source: Subwords
    target: Subwords


class Vocabularies:
    """The two dictionaries of a direction, and the subword model beside them."""

    def __init__(
        self, path: Path, source_lang: str, target_lang: str, files: Sequence[Path] = ()
    ) -> None:
        """Load the source's and the target's dictionary from `files`, or else from the folder."""
        self.path = path
        self.source_lang = source_lang
        self.target_lang = target_lang
        if not files:
            files = [self._find_dictionary(source_lang), self._find_dictionary(target_lang)]
        self.files = list(files)
        source_file, target_file = files
        self.source_dictionary = load_dictionary(source_file)
        self.target_dictionary = load_dictionary(target_file)

    def _find_dictionary(self, lang: str) -> Path:
        file = find_dictionary([self.path], [lang])
        if file is None:
            raise InputError(
                f"{self.path} holds neither dict.{lang}.txt nor dict.txt; copy it there"
            )
        return file

    @property
    def subword_files(self) -> list[Path]:
        """The files of subword models that the folder has."""
        names = SENTENCEPIECE, TARGET_SENTENCEPIECE, TOKENIZER_JSON
        return [self.path / name for name in names if (self.path / name).is_file()]

    @cached_property
    def subword_scheme(self) -> str | None:
        """How the target's subwords are marked, as `--post-process` names it. None is for words."""
        scheme = subword_scheme(self.target_dictionary.symbols)
        if not scheme and self.subword_files:
            return "sentencepiece"
        return scheme

    def tokenizer(self, config: TokenizerConfig | None = None) -> Tokenizer:
        """Build the tokenizer that cuts text in the source language, and joins the target's."""
        config = config or TokenizerConfig()
        subwords = self._load_subwords(config).source
        if config.tokenizer != "space":
            mismatch = moses_mismatch(self.source_dictionary.symbols, config)
            if mismatch:
                raise InputError(mismatch)
        languages = (self.source_lang, self.target_lang)
        return build_tokenizer(
            subwords, self.source_dictionary, self.target_dictionary, languages, config
        )

    def target_tokenizer(self, config: TokenizerConfig | None = None) -> Tokenizer:
        """Build the tokenizer of the opposite direction, which cuts text in the target language."""
        config = config or TokenizerConfig()
        subwords = self._load_subwords(config).target
        languages = (self.target_lang, self.source_lang)
        return build_tokenizer(
            subwords, self.target_dictionary, self.source_dictionary, languages, config
        )

    def complete_counts(self, config: TokenizerConfig | None = None) -> None:
        """Give dictionaries without real counts some that follow their tokens' frequency.

        A model that was built with them has no subword model to ask. No file is changed.
        """
        subwords = self._load_subwords(config or TokenizerConfig())
        source = self.source_dictionary
        target = self.target_dictionary
        source.count = complete_counts(source.symbols, source.count, subwords.source)
        target.count = complete_counts(target.symbols, target.count, subwords.target)

    def _load_subwords(self, config: TokenizerConfig) -> _SubwordModels:
        """Load each side's subword model, and check that the source's suits its dictionary."""
        source = config.load_subwords(self.path, self.subword_scheme)
        symbols = self.source_dictionary.symbols
        if not (self.path / TARGET_SENTENCEPIECE).is_file():
            source.check_dictionary(symbols)
            return _SubwordModels(source, source)
        target = SentencePieces(self.path / TARGET_SENTENCEPIECE)
        # A joint dictionary also has the symbols that only the target's model knows.
        source_symbols = (
            symbol
            for symbol in symbols
            if source.has_learnt(symbol) or not target.has_learnt(symbol)
        )
        source.check_dictionary(source_symbols)
        return _SubwordModels(source, target)

    def target_text(self, tokens: Row, scheme: str | None = None, unknown: str = "<unk>") -> str:
        """Turn target ids into a sentence, with the subwords joined."""
        dictionary = self.target_dictionary
        return dictionary.string(
            tokens,
            scheme or self.subword_scheme,
            unk_string=unknown,
            extra_symbols_to_ignore=[dictionary.pad()],
        )
