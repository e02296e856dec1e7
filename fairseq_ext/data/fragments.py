"""Words, phrases and headings, made from sentences. People type those, and a corpus has few."""

import random
import re

from fairseq_ext.runtime.text.words import find_words, has_letters

_LENGTHS = (1, 1, 2, 2, 3, 3, 4, 5, 6, 8, 12)
_FROM_THE_START = 0.3
_PAIRED = re.compile(r"""[][(){}<>"“”„«»]""")  # A fragment might hold only one of a pair.


def fragment(sentence: str, draw: random.Random) -> str | None:
    """Some of its words in a row, without a full stop: as they are, capitalised or as a title."""
    words = [word for word in find_words(sentence) if sentence[word[0]].isalnum()]
    length = min(draw.choice(_LENGTHS), len(words))
    first = 0 if draw.random() < _FROM_THE_START else draw.randint(0, len(words) - length)
    text = sentence[words[first][0] : words[first + length - 1][1]] if words else ""
    if _PAIRED.search(text) or not has_letters(text):
        return None
    if sentence.islower():  # The teacher may know no capitals.
        return text
    return draw.choice((text, _capitalised(text), _capitalised(text), _title(text)))


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def _title(text: str) -> str:
    return _capitalised(" ".join(_capitalised(w) if len(w) > 3 else w for w in text.split()))
