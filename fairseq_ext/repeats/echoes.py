"""What an echo is: a reply of at least five words, the whole of which is in its prompt."""

from fairseq_ext.repeats.loops import reply
from fairseq_ext.repeats.words import words

ECHO_WORDS = 5


def is_echo(answer: str, prompt: str) -> bool:
    """White space, signs and the reasoning do not count."""
    own = _spoken(reply(answer))
    return len(own) >= ECHO_WORDS and f" {' '.join(own)} " in f" {' '.join(_spoken(prompt))} "


def _spoken(text: str) -> list[str]:
    return [text[word.start : word.end] for word in words(text) if text[word.start].isalnum()]
