"""Where each token lies in the decoded text."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence

from fairseq_ext.repeats.words import Span

_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.
_BROKEN_CHARACTER = "\ufffd"


class DecodedText:
    """The text of some tokens, with the characters that each token gives.

    A token that is decoded alone loses its space, so each is decoded after the one before. Tokens
    that share the bytes of a character all get the same span.
    """

    def __init__(self, tokens: Sequence[int], decode: Callable[[list[int]], str]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        previous: list[int] = []
        pending: list[int] = []  # The tokens that do not yet end in a whole character.
        parts = []
        start = 0
        for count, token in enumerate(tokens, 1):
            pending.append(token)
            decoded = decode(previous + pending)
            can_wait = len(pending) < _LONGEST_CHARACTER and count < len(tokens)
            if can_wait and decoded.endswith(_BROKEN_CHARACTER):
                continue
            already_decoded = len(decode(previous)) if previous else 0
            part = decoded[already_decoded:]
            parts.append(part)
            end = start + len(part)
            self._starts += [start] * len(pending)
            self._ends += [end] * len(pending)
            start = end
            previous = pending
            pending = []
        self.text = "".join(parts)

    def span_of(self, token: int) -> Span:
        """Return the characters of the token at this position."""
        return Span(self._starts[token], self._ends[token])

    def mask(self, spans: Iterable[Span]) -> list[bool]:
        """Tell for each token whether it holds a character of any of the spans."""
        marked = [False] * len(self._ends)
        for span in spans:
            first = bisect_right(self._ends, span.start)
            end = bisect_left(self._starts, span.end)
            if first < end:
                marked[first:end] = [True] * (end - first)
        return marked
