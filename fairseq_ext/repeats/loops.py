"""What a loop is: 60 words in a row that bring no new pair of words, or an endless run."""

import heapq
import re
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

from fairseq_ext.repeats.counters import counted_lines
from fairseq_ext.repeats.rows import read_rows
from fairseq_ext.repeats.runs import find_runs
from fairseq_ext.repeats.words import Span, Word, words

LOOP_WORDS = 60
END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final")

_CYCLE_RUN = 16  # In a cycle, at least half of the runs of so many words are repeats.
_CLOSING_SIGNS = 16  # At most so many signs at the start of a loop belong to the text before it.


def passages(text: str) -> list[Span]:
    """Cut an answer into its reasoning and its reply, since a reply may repeat its own draft."""
    found = END_OF_REASONING.search(text)
    if found is None:
        return [Span(0, len(text))]
    return [Span(0, found.end()), Span(found.end(), len(text))]


def reply(text: str) -> str:
    """An answer without its reasoning."""
    return text[passages(text)[-1].start :]


def find_loops(text: str, cycles_only: bool = False) -> Iterator[Span]:
    """Yield the characters of each loop, in order and in time linear in the text's length.

    With `cycles_only`, a stretch of words counts only if it goes round, as a run always does.
    """
    found = heapq.merge(find_runs(text), _word_loops(text, cycles_only))
    loop = next(found, None)
    if loop is None:
        return
    for span in found:
        if span.start < loop.end:
            loop = Span(loop.start, max(loop.end, span.end))
        else:
            yield loop
            loop = span
    yield loop


def loop_start(text: str) -> int | None:
    """The character at which the text's first loop starts, if it has one."""
    return next((span.start for span in find_loops(text)), None)


def _word_loops(text: str, cycles_only: bool) -> Iterator[Span]:
    """Yield the characters of each long stretch of words that brings no new pair."""
    for passage in passages(text):
        if passage.end - passage.start <= LOOP_WORDS:
            continue
        given = read_rows(text, counted_lines(text, passage))
        for span in stale_spans(given, cycles_only):
            yield _from_first_word(text, span)


def _from_first_word(text: str, span: Span) -> Span:
    """Drop the signs that open a span, since they close the sentence before it."""
    for word in islice(words(text, span.start, span.end), _CLOSING_SIGNS):
        if text[word.start].isalnum():
            return Span(word.start, span.end)
    return span


def stale_spans(given: Iterable[Word], cycles_only: bool) -> Iterator[Span]:
    """Where at least `LOOP_WORDS` words in a row bring no new pair.

    A *cycle* is such a stretch that also says itself again. Right code may hold a long block twice,
    but it does not go round.
    """
    for stretch in _stretches(given):
        if len(stretch) > LOOP_WORDS and (not cycles_only or _is_cycle(stretch)):
            yield Span(stretch[0].start, stretch[-1].end)


def _stretches(given: Iterable[Word]) -> Iterator[list[Word]]:
    """Cut the words before each one that brings a new pair.

    A number also pairs with the number before it, or a list of digits would soon run out of pairs.
    """
    pairs: set[tuple[Hashable, Hashable]] = set()
    number_pairs: set[tuple[Hashable, Hashable]] = set()
    stretch: list[Word] = []
    last_word: Hashable = None
    last_number: Hashable = None
    for word in given:
        pair = (last_word, word.key)
        is_new = pair not in pairs
        pairs.add(pair)
        last_word = word.key
        if word.number is not None:
            pair = (last_number, word.key)
            is_new = is_new or pair not in number_pairs
            number_pairs.add(pair)
            last_number = word.key
        if is_new:
            yield stretch
            stretch = []
        stretch.append(word)
    yield stretch


def _is_cycle(stretch: list[Word]) -> bool:
    keys = [word.key for word in stretch]
    runs = [tuple(keys[i : i + _CYCLE_RUN]) for i in range(len(keys) - _CYCLE_RUN + 1)]
    return 2 * len(set(runs)) <= len(runs)
