"""The spelling that a model knows best: straight quotes, and words that are not all capitals."""

import re
import unicodedata
from functools import lru_cache
from itertools import groupby, pairwise

from fairseq_ext.runtime.text.words import Range
from fairseq_ext.tokenization.languages import short_code
from fairseq_ext.tokenization.special_ids import UNK
from fairseq_ext.tokenization.tokenizer import Tokenizer

APOSTROPHE_ENTITY = r"(?<=\w)&(?:apos|rsquo|#0?39|#x27|#8217);(?=\w)"

_INVISIBLE = "\xad\u200b\u200e\u200f\u2060\ufeff"
_LETTERS = re.compile(r"[^\W\d_]+")
_MAY_BE_CAPITAL = "[A-ZÀ-Þ\u0100-\U0010ffff]"
_MAY_BE_CAPITALS = re.compile(_MAY_BE_CAPITAL + _MAY_BE_CAPITAL)  # It is slower with a count.
_SHOUTED_SHARE = 0.8
_LONGEST_ACRONYM = 3  # US, IT and WHO are not the words that they spell.
_CAPITAL_NOUNS = ("de", "lb")
_DOTTED_I = ("tr", "az")
_CACHED_WORDS = 50_000


class Typography:
    """The quotes that a model reads, and the invisible characters that it does not.

    The defaults are for a model whose subwords are yet to be learnt.
    """

    def __init__(self, single: str = "'", curls: bool = False, hidden: str = _INVISIBLE) -> None:
        """`single` is the apostrophe. With `curls`, double quotes open and close."""
        self._curls = curls
        self._plain = dict.fromkeys("'‘’‚‛ʼ", single)
        self._plain |= dict.fromkeys("“”„‟", '"')
        self._plain |= dict.fromkeys("‐‑", "-")
        del self._plain[single]
        self._typeset = re.compile(f"[{''.join(self._plain)}]")
        self._hidden = hidden

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Typography":
        """Choose by the characters that a model's subwords and dictionary have."""
        single = "'" if tokenizer.knows("a'a") or not tokenizer.knows("a’a") else "’"
        curls = not tokenizer.knows('"') and tokenizer.knows("“ ”")
        hidden = "".join(c for c in _INVISIBLE if not tokenizer.knows(c))
        return cls(single, curls, hidden)

    def visible(self, text: str) -> str:
        """Drop soft hyphens and their like, and restore apostrophes that HTML has escaped."""
        if "&" in text:
            text = re.sub(APOSTROPHE_ENTITY, "'", text)
        if not text.isascii():
            for character in self._hidden:
                text = text.replace(character, "")
        return text

    def requote(self, text: str) -> str:
        """Replace quotes and hyphens with the model's own, character for character."""
        if text.isascii() and "'" not in text and '"' not in text:
            return text
        text = self._typeset.sub(lambda found: self._plain[found[0]], text)
        if self._curls:
            text = re.sub(r'(?<![^\s(])"', "“", text).replace('"', "”")
        return text

    def apply(self, text: str) -> str:
        """Make a text visible, and requote it."""
        return self.requote(self.visible(text))


def has_shouting(text: str) -> bool:
    """Tell whether a text is all in capitals, or has a longer word in them than an acronym."""
    if text.isupper():
        return True
    return any(len(word) > _LONGEST_ACRONYM and word.isupper() for word in _LETTERS.findall(text))


class Spelling:
    """All that it knows of the source language comes from the model's subwords and dictionary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._source_lang, self._target_lang = map(short_code, tokenizer.languages)
        self.is_caseless = "".join(tokenizer.source).islower()
        self.typography = Typography.of(tokenizer)
        self.lacks = lru_cache(_CACHED_WORDS)(self._lacks)
        self._ordinary = lru_cache(_CACHED_WORDS)(self._likeliest_case)

    def respell(self, text: str, keep_capitals: bool = False) -> tuple[str, list[Range]]:
        """Spell a sentence for the model, at the same length, and say where it was in capitals.

        With `keep_capitals`, those stay if the model can read any.
        """
        shouted = [] if keep_capitals else self._shouted(text)
        text = self.typography.requote(text)
        if self.is_caseless:
            return _LETTERS.sub(lambda word: self._lower(word[0]), text), shouted
        first = _LETTERS.search(text) if shouted else None
        for start, end in shouted:
            for word in _LETTERS.finditer(text, start, end):
                at = word.start()
                if not word[0].isupper():
                    continue
                is_suffix = text[at - 1 : at] in ("'", "’") and text[at - 2 : at - 1].isalpha()
                form = self._lower(word[0]) if is_suffix else self._ordinary(word[0])
                if first and at == first.start():
                    form = word[0][0] + form[1:]
                text = text[:at] + form + text[word.end() :]
        return text, shouted

    def capitals(self, text: str) -> str:
        """Target text in capitals. `ß` becomes `ẞ`, since MASSE and MAẞE are different words."""
        text = text.replace("i", "İ") if self._target_lang in _DOTTED_I else text
        return text.replace("ß", "ẞ").upper()

    def _lacks(self, word: str) -> bool:
        """Whether the model cannot read a word, in capitals or in their ordinary form."""
        word = self.typography.apply(word)
        forms = {word, self._lower(word)} if self.is_caseless or word[1:].isupper() else {word}
        # Some subword models would read m² as m2.
        is_rewritten = any(unicodedata.category(c) == "No" for c in word)
        return is_rewritten or (bool(word) and not any(map(self._tokenizer.knows, forms)))

    def _lower(self, word: str) -> str:
        word = word.replace("I", "ı") if self._source_lang in _DOTTED_I else word
        return word.replace("İ", "i").lower()

    def _shouted(self, text: str) -> list[Range]:
        """The whole sentence, or each run of words in capitals that holds a common word."""
        if text[1:].islower() or not _MAY_BE_CAPITALS.search(text):
            return []
        if not any(a.isupper() and b.isupper() for a, b in pairwise(text)):
            return []
        words = list(_LETTERS.finditer(text))
        upper, lower = (sum(map(test, text)) for test in (str.isupper, str.islower))
        is_mixed = any(len(word[0]) > 1 and word[0].islower() for word in words)
        if upper >= _SHOUTED_SHARE * (upper + lower) and not is_mixed:
            return [(0, len(text))]
        runs = (list(run) for is_upper, run in groupby(words, lambda w: w[0].isupper()) if is_upper)
        return [(r[0].start(), r[-1].end()) for r in runs if any(self._is_common(w[0]) for w in r)]

    def _is_common(self, word: str) -> bool:
        form = self._ordinary(word)
        return len(word) > _LONGEST_ACRONYM and form != word and len(self._tokens(form)) == 1

    def _likeliest_case(self, word: str) -> str:
        """The form with the fewest subwords. Among equals it is the one in small letters, since a
        joint dictionary may have the other from the target language; but for a single letter, and
        in a language that capitalises its nouns, it is the more frequent one."""
        lower = self._lower(word)
        by_frequency = len(word) == 1 or self._source_lang in _CAPITAL_NOUNS

        def cost(form: str) -> tuple[bool, int, int]:
            tokens = self._tokens(form)
            rarest = 0
            if by_frequency:
                rarest = max((self._tokenizer.source_ranks[token] for token in tokens), default=0)
            return UNK in tokens, len(tokens), rarest

        return min(lower, word[0] + lower[1:], word, key=cost)

    def _tokens(self, word: str) -> list[int]:
        return self._tokenizer.encode(self._tokenizer.fit(self._tokenizer.cut(word)))[:-1]
