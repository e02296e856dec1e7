from typing import Any

from fairseq_ext import Translator
from fairseq_ext.runtime.text.pipeline import Pipeline


def TextTranslator(tokenizer: Any, search: Any, split: bool) -> Translator:  # RENAMED
    translator = Translator.__new__(Translator)
    translator._tokenizer = tokenizer
    translator._search = search
    translator._pipeline = Pipeline(tokenizer, search, split)
    return translator
