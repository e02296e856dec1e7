"""Where each token lies in the decoded text."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence

from fairseq_ext.repeats.words import Span

_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


class DecodedText:
    """A token that is decoded alone loses its space, so each is decoded after the one before."""

    def __init__(self, tokens: Sequence[int], decode: Callable[[list[int]], str]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        before: list[int] = []
        waiting: list[int] = []
        parts = []
        size = 0
        for place, token in enumerate(tokens, 1):
            waiting.append(token)
            both = decode(before + waiting)
            has_room = len(waiting) < _LONGEST_CHARACTER and place < len(tokens)
            if both.endswith("\ufffd") and has_room:
                continue
            parts.append(both[len(decode(before)) if before else 0 :])
            self._starts += [size] * len(waiting)
            size += len(parts[-1])
            self._ends += [size] * len(waiting)
            before = waiting
            waiting = []
        self.text = "".join(parts)

    def span_of(self, token: int) -> Span:
        return Span(self._starts[token], self._ends[token])

    def tokens_of(self, span: Span) -> slice:
        """Those that hold a character of the span."""
        return slice(bisect_right(self._ends, span.start), bisect_left(self._starts, span.end))

    def mask(self, spans: Iterable[Span]) -> list[bool]:
        marked = [False] * len(self._ends)
        for tokens in map(self.tokens_of, spans):
            marked[tokens] = [True] * len(marked[tokens])
        return marked
