"""BLEU that suits the target language and the form of its text."""

import logging
import re
from collections.abc import Sequence

from sacrebleu.metrics import BLEU

from fairseq_ext.errors import InputError
from fairseq_ext.tokenization.languages import primary_language

logger = logging.getLogger(__name__)

TOKENIZERS = ("auto", "13a", "intl", "zh", "ja-mecab", "ko-mecab", "char", "none")
TOKENIZER_HELP = "sacreBLEU's tokeniser; auto goes by the target language"

_BY_LANGUAGE = {
    **dict.fromkeys(("zh", "zho", "cmn", "yue", "zhs", "zht"), "zh"),
    **dict.fromkeys(("ja", "jp", "jpn"), "ja-mecab"),
    **dict.fromkeys(("ko", "kor"), "ko-mecab"),
    **dict.fromkeys(("th", "tha", "lo", "lao", "km", "khm", "my", "mya", "bo", "bod"), "char"),
}
# Chinese, Japanese, and the scripts of Thai, Lao, Tibetan, Burmese and Khmer.
_UNSPACED = re.compile("[\u4e00-\u9fff\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff]")


def needs_segmenting(lang: str) -> bool:
    """Tell whether splitting at spaces and punctuation is too coarse for the language."""
    return primary_language(lang) in _BY_LANGUAGE


def build_bleu(choice: str, lang: str, references: list[str] | None = None) -> BLEU:
    """Build sacreBLEU's metric, with a `choice` of `TOKENIZERS`.

    If MeCab is not installed, `auto` takes characters for words.
    """
    name = choice
    if choice == "auto":
        name = _BY_LANGUAGE.get(primary_language(lang), "13a")
    reference_sets = [references] if references else None
    try:
        return BLEU(tokenize=name, force=True, references=reference_sets)
    except RuntimeError:
        if not name.endswith("mecab"):
            raise
    extra = name.removesuffix("-mecab")
    remedy = f"the tokeniser {name} needs `pip install 'sacrebleu[{extra}]'`"
    if choice != "auto":
        raise InputError(remedy)
    logger.warning("BLEU is on characters: %s", remedy)
    return build_bleu("char", lang, references)


def is_unspaced(lines: Sequence[str]) -> bool:
    """Tell whether the text is mostly in a script that puts no spaces between its words."""
    text = "".join(lines)
    return len(_UNSPACED.findall(text)) > len(text) / 2


def is_tokenized(lines: Sequence[str]) -> bool:
    """Tell whether most full stops and commas stand apart, as Moses's tokeniser leaves them."""
    preceding = []
    for line in lines:
        preceding += re.findall(r"(.)[.,](?: |$)", line)
    return preceding.count(" ") > len(preceding) / 2
