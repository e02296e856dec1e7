"""Whether a translation is blank, loops, or is its source untranslated. It needs only the texts."""

import re
from collections import Counter
from collections.abc import Iterator
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from fairseq_ext.runtime.text.words import find_words, has_letters, is_spaced

_REPEAT_IN_WORD = re.compile(
    r"""
    (?P<letter>\S) (?P=letter){3,}  # Three equal letters are no repeat, as in "Schifffahrt".
    | (?P<syllable>\S{2,20}?) (?P=syllable){2,}
    """,
    re.VERBOSE,
)
_FEWEST_REPEATED_SIGNS = 12
_SHORTEST_DOUBLED_PHRASE = 6
_MOST_DISTINCT_SHARE = 0.75

# A web address, a mail address, a path, a placeholder, a tag or a name from a program.
_CODE = re.compile(r"[/\\@_=<>{}%]|[a-z]\.[a-z]", re.ASCII)
_SENTENCE_END = re.compile(r"[.!?。！？؟।]\W{0,3}$")
_COPIED_SHARE = 0.9
_REWRITTEN_SHARE = 0.25
_FEWEST_IN_A_SENTENCE = 2
_FEWEST_IN_A_HEADING = 4
_UNSPACED_LETTERS_A_WORD = 3


class Fault(Enum):
    """What makes a translation useless. Each value ends a sentence that starts with "It"."""

    BLANK = "is blank"
    LOOP = "loops"
    COPY = "is an untranslated copy"


def find_fault(source: str, translation: str, keep_copies: bool = False) -> Fault | None:
    """Judge one translation by its source. A blank source has no wrong translation."""
    if not source.strip():
        return None
    if not translation.strip():
        return Fault.BLANK
    if is_loop(source, translation):
        return Fault.LOOP
    if not keep_copies and is_copy(source, translation):
        return Fault.COPY
    return None


class _Repetition(NamedTuple):
    """A stretch in which each pair of neighbouring words has come before."""

    words: list[str]
    is_adjacent: bool
    """Whether it starts right after the words that it repeats."""

    @property
    def goes_round(self) -> bool:
        """Whether it is longer and more regular than a phrase that a writer uses twice."""
        length = len(self.words)
        if not any(_is_real_word(word) for word in self.words):
            return length >= _FEWEST_REPEATED_SIGNS
        pairs = list(pairwise(self.words))
        if len(set(pairs)) <= _MOST_DISTINCT_SHARE * len(pairs):
            return True
        return self.is_adjacent and length >= _SHORTEST_DOUBLED_PHRASE


def is_loop(source: str, translation: str) -> bool:
    """Tell whether a translation goes round, for over twice as many words as its source repeats."""
    lengths = [len(one.words) for one in _find_repetitions(translation) if one.goes_round]
    if not lengths:
        return False
    repeated_in_source = sum(len(one.words) for one in _find_repetitions(source))
    return max(lengths) > 2 * repeated_in_source + 2


def _find_repetitions(text: str) -> Iterator[_Repetition]:
    """Find the repetitions of a text, in time linear in its length."""
    words = _split_words(_REPEAT_IN_WORD.sub(_space_out, text.casefold()))
    seen: set[tuple[str, str]] = set()
    start = 0
    # The blank at the end makes a new pair, which closes the last stretch.
    for place, pair in enumerate(pairwise([*words, ""])):
        if pair in seen:
            continue
        if start < place:
            stretch = words[start : place + 1]
            before = words[max(start - len(stretch), 0) : start]
            yield _Repetition(stretch, is_adjacent=before == stretch)
        seen.add(pair)
        start = place + 1


def _space_out(repeat: re.Match[str]) -> str:
    """Turn `lalala` into `la la la`, since a model may loop on a subword."""
    unit = repeat["letter"] or repeat["syllable"]
    times = len(repeat[0]) // len(unit)
    return f" {unit} " * times


def _split_words(text: str) -> list[str]:
    return [text[start:end] for start, end in find_words(text)]


def _is_real_word(word: str) -> bool:
    """Tell a word from a sign, a number or a single letter.

    Those rightly come in runs, as in `1 000 000` or `Grrrr`.
    """
    return has_letters(word) and (len(word) > 1 or not is_spaced(word))


def is_copy(source: str, translation: str) -> bool:
    """Tell whether a translation has nearly all the ordinary words of its source, and few others.

    A source with few ordinary words, such as a name, a number or a short heading, is never copied
    wrongly.
    """
    if translation.isupper():  # Then capitals are no sign of names.
        source = source.lower()
        translation = translation.lower()
    if _is_clearly_rewritten(source, translation):
        return False
    given = _prose_words(source)
    written = _prose_words(translation)
    ordinary = [word for word in given if not word[0].isupper()]
    if _share_among(ordinary, written) < _COPIED_SHARE:
        return False
    folded_given = [word.casefold() for word in given]
    folded_written = [word.casefold() for word in written]
    if _share_among(folded_written, folded_given) < _COPIED_SHARE:
        return False
    spaced = sum(is_spaced(word[0]) for word in ordinary)
    unspaced = len(ordinary) - spaced
    count = spaced + unspaced / _UNSPACED_LETTERS_A_WORD
    if _SENTENCE_END.search(source):
        return count >= _FEWEST_IN_A_SENTENCE
    return count >= _FEWEST_IN_A_HEADING


def _is_clearly_rewritten(source: str, translation: str) -> bool:
    """Tell whether many of the source's words are gone, which quickly settles most real cases."""
    parts = source.split()
    ordinary = [part for part in parts if part.isalpha() and part.islower()]
    missing = [word for word in ordinary if word not in translation]
    return len(missing) > max(_REWRITTEN_SHARE * len(parts), 1)


def _prose_words(text: str) -> list[str]:
    """List the words that start with a letter, without those of addresses and code."""
    prose = " ".join(part for part in text.split() if not _CODE.search(part))
    return [word for word in _split_words(prose.replace("’", "'")) if word[0].isalpha()]


def _share_among(words: list[str], others: list[str]) -> float:
    """Return the share of `words` that `others` has too."""
    shared = Counter(words) & Counter(others)
    return shared.total() / max(len(words), 1)
