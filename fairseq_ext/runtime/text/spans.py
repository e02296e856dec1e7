"""Protected spans: the parts of a text that must come through translation unchanged."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from fairseq_ext.runtime.text.numbers import find_long_numbers
from fairseq_ext.runtime.text.ordinals import starts_with_ordinal
from fairseq_ext.runtime.text.spelling import APOSTROPHE_ENTITY
from fairseq_ext.runtime.text.words import Range, find_words, is_spaced
from fairseq_ext.tokenization.languages import short_code


class Role(Enum):
    WORD = auto()
    """It takes a word's place in the sentence, so the model reads a stand-in for it."""
    OPEN = auto()
    """It clings to the next word. The model never sees it, nor any of the roles below."""
    CLOSE = auto()
    """It clings to the word before."""
    JOIN = auto()
    """It ties two words together, as in `and/or`."""
    ALONE = auto()
    """It stands between words."""
    BREAK = auto()
    """It ends a sentence, as a tab or `</p>` does."""


class Span(NamedTuple):
    start: int
    end: int
    role: Role
    name: str = ""
    """What an `OPEN` span shares with the one that closes it. A tag's starts with `<`."""


_FLAGS = r"[-+0#]?\d*(?:\.\d+)?(?:hh?|ll?|z)?[sdifuxXeEgGcorp@]"
UNNUMBERED = rf"%{_FLAGS}|\{{(?:[:!][^{{}}]*)?\}}"
"""Placeholders that a program fills in the order in which they come."""

_URL_PART = r"""[^\s<>"“”()\u3000-\u303f\uff00-\uff20]"""
_URL_REST = rf"""(?:{_URL_PART}|\({_URL_PART}*\))*(?<![.,;:!?'’*\]…])"""
_NAME = r"[A-Za-z0-9_]"
# Each alternative either starts with a sign, or only at the start of a word. The repeats that may
# run past another start are bounded. So the search takes linear time.
_PATTERNS = {
    "verbatim": r"<(?P<element>(?i:code|kbd|pre|script|style))\b[^<>]*>.{0,5000}?</(?P=element)>"
    r"|`[^`]{1,500}`",
    "tag": r"""<(?P<slash>/?)(?P<tag_name>\w[\w:.-]*)"""
    r"""(?:\s(?:"[^"<]*"|'[^'<]*'|[^<>"'])*|\s[^<>]*)?/?>""",
    "parting": r"<!--.{0,5000}?-->|<[!?][^<>]*>|\t|\\[nrt](?![a-z]*\\[a-z]{2})"
    r"|^WEBVTT\b.*|^ *[\d:.,]+ --> .*",
    "link": r"\]\((?:[^()\s]|\([^()\s]*\)){0,2000}(?: \"[^\"]{0,200}\")?\)",
    "apostrophe": APOSTROPHE_ENTITY,  # It is part of its word.
    # Bullets and numbers of lists, the styles of subtitles and terminals, and smileys
    "sign": r"^ *(?:[-–—•*+>#]+(?= )|[-–—•](?=[^\W\d])|\(?(?:\d{1,3}|[a-z])\)|\d{1,3}\.(?= ))"
    r"|\{\\[^{}]*\}|\x1b\[[\d;]*[A-Za-z]|(?<!\S)(?:[:;]-?[()DP]|<3|:[a-z_+]+:)(?!\w)",
    "word": "|".join(
        (
            r"[$#%]?\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}",  # {name}, {{x}}, ICU's plurals
            rf"(?<![\d%])%(?:[A-Z_]{{2,}}%|(?:\d+\$|\(\w+\))?{_FLAGS}|\d)|%%",
            rf"(?<![A-Za-z0-9+])(?:[A-Za-z][A-Za-z0-9+]*://|www\.|mailto:){_URL_REST}",
            r"(?<![\w.+%'-])[\w.+%'-]+@[\w-]+(?:\.[\w-]+)+",  # Mail
            r"(?<!\w)[@#]\w+(?:[.@-]\w+)*#?",  # Handles and hashtags
            # Hosts and files
            rf"(?<![\w.-])(?:[\w-]+\.)+[a-z][a-z0-9]{{1,5}}(?![\w-])(?:(?:[/?]|:\d){_URL_REST})?",
            # Paths and flags
            r"(?<![^\s(\"'])(?:~?/|\.\.?/|[A-Za-z]:\\|\\\\|--(?=[a-z]))[\w./\\=-]*[\w/\\]",
            rf"(?<!{_NAME})[A-Za-z0-9]+(?:_+[A-Za-z0-9]+)+",  # snake_case
            r"(?<![\w.])[A-Z]\w+(?:\.[A-Z]\w+)+",  # System.Console
            rf"(?<!{_NAME})(?={_NAME}*\d)(?={_NAME}*[A-Z]){_NAME}+",  # 35GB, B52
            # 9:30, 1-0 and 22%
            r"(?<![\d.,])\d+(?:[.,]\d+)*(?:(?:[:/–-]\d+(?:[.,]\d+)*)+[%a-z]*|%)",
            r"(?<![^\s(])-\d+(?:[.,]\d+)*%?",
        )
    ),
    "entity": r"&(?:[A-Za-z]\w{1,30}|#\d{1,7}|#[xX]\w{1,6});",
}
_MAY_MATCH = re.compile(r"[\d<`\t\\{%@#&_:;/\]\x1b]|\.\w|--|^\W|^\w\)|^WEBVTT")
_BLOCKS = """address article aside blockquote body br button caption dd div dl dt figcaption figure
    footer form h1 h2 h3 h4 h5 h6 head header hr html label li link main meta nav ol option p
    section select summary table tbody td tfoot th thead title tr ul""".split()  # noqa: SIM905
_INLINE = """a abbr b bdi cite del em font g i ins mark q s small span strong sub sup
    u""".split()  # noqa: SIM905
_MARKUP = "#*@[\\]_{}…"
_OPENERS = dict(zip(")]}>”»」』）】", '([{<"«「『（【', strict=True))
_FILLER = "\0"


@cache
def _pattern() -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<{name}>{text})" for name, text in _PATTERNS.items()))


def blank_out(text: str, ranges: list[Range], filler: str) -> str:
    """The text with each character of the ranges, which are in order, replaced."""
    parts = list[str]()
    done = 0
    for start, end in ranges:
        parts += text[done:start], filler * (end - start)
        done = end
    return "".join(parts) + text[done:]


class SpanFinder:
    def __init__(self, lacks: Callable[[str], bool], language: str = "") -> None:
        """`lacks` tells the words that the model cannot read. `language` is the text's."""
        self._lacks = lacks
        self._language = short_code(language)
        self._ordinary = {" "}  # The characters seen so far that the model reads in any word.
        self._plain = {" "}  # Those of them that are no part of any pattern or pair.

    def find(self, text: str, numbers: bool = False) -> list[Span]:
        """The spans of one line or sentence, in order. With `numbers`, long numbers are spans."""
        spans = list(_matches(text)) if _MAY_MATCH.search(text) else []
        if spans and starts_with_ordinal(self._language, text):
            del spans[0]  # It was taken for the number of a list.
        rest = blank_out(text, [span[:2] for span in spans], " ") if spans else text
        unpaired = _unpaired(rest)
        if numbers or unpaired or not self._is_ordinary(rest):
            spans = sorted([*spans, *self._odd_words(rest, unpaired, numbers)], key=lambda s: s[0])
        return _with_roles(text, _merged(text, spans)) if spans else spans

    def is_plain(self, text: str) -> bool:
        """A quick test. If true, the text has no spans, and no sentence ends before it does."""
        return (
            self._plain.issuperset(text[:-1])
            and (text[-1:] in self._plain or (text[-1:] in ".!?" and text[-1:] in self._ordinary))
            and text[:1].isalpha()
            and "--" not in text
            and not text.startswith("WEBVTT")
        )

    def _is_ordinary(self, text: str) -> bool:
        for c in set(text) - self._ordinary:
            if not (_is_symbol(c) or self._lacks(f"{c} {c * 3}")):
                self._ordinary.add(c)
                if c.isalpha() or c in ",'-":
                    self._plain.add(c)
        return self._ordinary.issuperset(text)

    def _odd_words(self, text: str, unpaired: str, numbers: bool) -> Iterator[Span]:
        """Symbols, and the words that the model cannot read."""
        # A soft hyphen ties its word together, and no model reads it.
        text = re.sub(APOSTROPHE_ENTITY, lambda entity: "\xad" * len(entity[0]), text)
        digits = blank_out(text, find_long_numbers(text), _FILLER) if numbers else text
        for start, end in find_words(text):
            word = text[start:end]
            if word[0].isalnum():
                if _FILLER in digits[start:end] or self._lacks(word):
                    yield Span(start, end, Role.WORD)
            elif _is_symbol(word[0]) or word[0] in unpaired or self._lacks(word):
                around = text[start - 1 : start] + text[end : end + 1]
                kind = unicodedata.category(word[0])
                is_unit = (kind == "Sm" or word in "°‰") and any(map(str.isdecimal, around))
                if kind == "Sc" or is_unit:
                    yield _whole_word(text, start, end)
                else:
                    yield Span(start, end, Role.ALONE)


def _is_symbol(character: str) -> bool:
    return character in _MARKUP or unicodedata.category(character).startswith("S")


def _unpaired(text: str) -> str:
    """The brackets and quotes that are left open, as in one sentence of a longer quotation."""
    brackets = "()" if text.count("(") != text.count(")") else ""
    return brackets + ('"“”„' if sum(map(text.count, '"“”„')) % 2 else "")


def _whole_word(text: str, start: int, end: int) -> Span:
    """A sign with the word or number on either side of it, as in `US$3.50` and `20°C`."""

    def belongs(at: int) -> bool:
        is_inner = text[at] in ".," and text[at - 1 : at + 2 : 2].isdecimal() and at + 1 < len(text)
        return is_inner or is_spaced(text[at])

    while start and belongs(start - 1):
        start -= 1
    while end < len(text) and belongs(end):
        end += 1
    return Span(start, end, Role.WORD)


def _matches(text: str) -> Iterator[Span]:
    closed = None  # The end of the last element of an unknown kind.
    for match in _pattern().finditer(text):
        kind, (start, end) = match.lastgroup, match.span()
        if kind == "tag":
            name = match["tag_name"]
            is_closing = bool(match["slash"])
            is_known = name.isdecimal() or name.lower().rpartition(":")[2] in _INLINE
            # Where such elements follow each other, as in a file of strings, each is a text.
            follows = closed is not None and not (
                is_known or is_closing or text[closed:start].strip()
            )
            closed = end if is_closing and not is_known else None
            if name.lower() in _BLOCKS or follows:
                yield Span(start, end, Role.BREAK)
            elif match[0].endswith("/>") or name.lower() == "img":
                yield Span(start, end, Role.ALONE)
            else:
                yield Span(start, end, Role.CLOSE if is_closing else Role.OPEN, f"<{name}")
        elif kind == "link":
            yield Span(start, end, Role.CLOSE, "[")
        elif kind == "entity" and html.unescape(match[0]).isalpha():
            yield _whole_word(text, start, end)
        elif kind in ("sign", "entity"):
            yield Span(end - len(match[0].lstrip()), end, Role.ALONE)
        elif kind != "apostrophe":
            yield Span(start, end, Role.BREAK if kind == "parting" else Role.WORD)


def _merged(text: str, spans: list[Span]) -> list[Span]:
    """One span for each run of signs, and for words that only spaces part."""
    merged = spans[:1]
    for span in spans[1:]:
        last = merged[-1]
        between = text[last.end : span.start]
        is_run = span.role is last.role and (
            not between.strip() if span.role is Role.WORD else not between and not span.name
        )
        if is_run or span.start < last.end:
            role = Role.WORD if Role.WORD in (span.role, last.role) else last.role
            merged[-1] = Span(last.start, max(last.end, span.end), role)
        else:
            merged.append(span)
    return merged


def _with_roles(text: str, spans: list[Span]) -> list[Span]:
    """What a sign does shows in what it touches."""
    shape = blank_out(text, [span[:2] for span in spans if span.role is Role.WORD], "a")

    def role_of(span: Span) -> Span:
        start, end = span[:2]
        before = shape[start - 1 : start]
        after = shape[end : end + 1]
        if after.isalnum() and before.isalnum():
            return Span(start, end, Role.JOIN)
        if after.isalnum() or (not before.strip() and after.strip(" .,;:!?")):
            return Span(start, end, Role.OPEN, text[end - 1].replace("“", '"'))
        if before.strip():
            return Span(start, end, Role.CLOSE, _OPENERS.get(text[start], text[start]))
        return span

    return [role_of(span) if span.role is Role.ALONE else span for span in spans]
