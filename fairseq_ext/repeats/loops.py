"""What a loop is, and what an echo is.

A *loop* is 60 words in a row that bring no new pair of words. Or it is a *run*, which has no words:
endless white space, or one sign or syllable. An *echo* is a reply of at least five words, the whole
of which is in its prompt.
"""

import heapq
import re
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

from fairseq_ext.repeats.word_keys import keyed_words
from fairseq_ext.repeats.words import RULING_SIGNS, Span, Word, split_words

LOOP_WORDS = 60
ECHO_WORDS = 5
LAYOUT_RUN = 300
"""The most characters in a right run of white space, or of signs that can rule a line."""
OTHER_RUN = 100
"""The most characters in a right run of anything else, such as a letter or an emoji.

Such a character may take four tokens, and a training answer has 400.
"""

_CYCLE_NGRAM = 16  # In a cycle, at least half of the n-grams of so many words are repeats.
_CLOSING_SIGNS = 16  # At most so many signs at the start of a loop belong to the text before it.

_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final")
_LONG_BLANK = re.compile(rf"(?<!\s)\s{{{LAYOUT_RUN + 1},}}")
_LONG_UNBROKEN = re.compile(rf"(?<!\S)\S{{{OTHER_RUN + 1},}}")
_REPEATED_UNIT = re.compile(r"(?P<unit>\D{1,10}?)(?P=unit){9,}")
_RULING_SIGN = re.compile(f"[{RULING_SIGNS}]")


def split_passages(text: str) -> list[Span]:
    """Cut an answer into its reasoning, if it has any, and its reply.

    Each is read alone, since a reply may repeat its own draft.
    """
    marker = _END_OF_REASONING.search(text)
    if marker is None:
        return [Span(0, len(text))]
    return [Span(0, marker.end()), Span(marker.end(), len(text))]


def without_reasoning(text: str) -> str:
    """Return the reply of an answer, which is what follows its reasoning."""
    last_passage = split_passages(text)[-1]
    return text[last_passage.start :]


def find_loops(text: str, cycles_only: bool = False) -> Iterator[Span]:
    """Yield the characters of each loop, in order and in time linear in the text's length.

    With `cycles_only`, a stretch of words counts only if it goes round, as a run always does.
    """
    spans = heapq.merge(find_runs(text), _find_word_loops(text, cycles_only))
    loop = next(spans, None)
    if loop is None:
        return
    for span in spans:
        if span.start < loop.end:
            loop = Span(loop.start, max(loop.end, span.end))
        else:
            yield loop
            loop = span
    yield loop


def loop_start(text: str, cycles_only: bool = False) -> int | None:
    """Return the character at which the text's first loop starts, or None if it has no loop."""
    first = next(find_loops(text, cycles_only), None)
    return None if first is None else first.start


def find_runs(text: str) -> Iterator[Span]:
    """Yield each run that is too long to be a ruler, an indentation or a cry, in order."""
    blanks = (Span(*blank.span()) for blank in _LONG_BLANK.finditer(text))
    return heapq.merge(blanks, _find_repeated_units(text))


def _find_repeated_units(text: str) -> Iterator[Span]:
    """Yield the long runs of a few characters, each from where they come for the second time."""
    for unbroken in _LONG_UNBROKEN.finditer(text):
        for run in _REPEATED_UNIT.finditer(text, unbroken.start(), unbroken.end()):
            longest = LAYOUT_RUN if _RULING_SIGN.search(run["unit"]) else OTHER_RUN
            if run.end() - run.start() > longest:
                yield Span(run.end("unit"), run.end())


def _find_word_loops(text: str, cycles_only: bool) -> Iterator[Span]:
    """Yield the characters of each long stretch of words that brings no new pair."""
    for passage in split_passages(text):
        if passage.end - passage.start <= LOOP_WORDS:  # Each word takes at least one character.
            continue
        for span in stale_spans(keyed_words(text, passage), cycles_only):
            yield _drop_opening_signs(text, span)


def _drop_opening_signs(text: str, span: Span) -> Span:
    """Start a span at its first word, since the signs before that close the sentence before it."""
    for word in islice(split_words(text, span.start, span.end), _CLOSING_SIGNS):
        if text[word.start].isalnum():
            return Span(word.start, span.end)
    return span


def stale_spans(words: Iterable[Word], cycles_only: bool) -> Iterator[Span]:
    """Yield each stretch in which at least `LOOP_WORDS` words in a row bring no new pair.

    A *cycle* is such a stretch that also says itself again. Right code may hold a long block twice,
    but it does not go round.
    """
    for stretch in _cut_at_new_pairs(words):
        if len(stretch) <= LOOP_WORDS:  # Its first word is the one that brought a new pair.
            continue
        if cycles_only and not _is_cycle(stretch):
            continue
        yield Span(stretch[0].start, stretch[-1].end)


def _cut_at_new_pairs(words: Iterable[Word]) -> Iterator[list[Word]]:
    """Cut the words before each one that brings a new pair.

    A number also pairs with the number before it, or a list of digits would soon run out of pairs.
    """
    word_pairs: set[tuple[Hashable, Hashable]] = set()
    number_pairs: set[tuple[Hashable, Hashable]] = set()
    stretch: list[Word] = []
    last_word: Hashable = None
    last_number: Hashable = None
    for word in words:
        word_pair = (last_word, word.key)
        is_new = word_pair not in word_pairs
        word_pairs.add(word_pair)
        last_word = word.key
        if word.number is not None:
            number_pair = (last_number, word.key)
            if number_pair not in number_pairs:
                is_new = True
                number_pairs.add(number_pair)
            last_number = word.key
        if is_new:
            yield stretch
            stretch = []
        stretch.append(word)
    yield stretch


def _is_cycle(stretch: list[Word]) -> bool:
    keys = [word.key for word in stretch]
    starts = range(len(keys) - _CYCLE_NGRAM + 1)
    distinct = {tuple(keys[start : start + _CYCLE_NGRAM]) for start in starts}
    return len(distinct) <= len(starts) / 2


def is_echo(answer: str, prompt: str) -> bool:
    """Whether an answer only copies part of its prompt.

    White space, signs and the reasoning do not count.
    """
    reply_words = _words_without_signs(without_reasoning(answer))
    if len(reply_words) < ECHO_WORDS:
        return False
    reply_text = " ".join(reply_words)
    prompt_text = " ".join(_words_without_signs(prompt))
    return f" {reply_text} " in f" {prompt_text} "  # The spaces keep it from matching half a word.


def _words_without_signs(text: str) -> list[str]:
    words = split_words(text)
    return [text[word.start : word.end] for word in words if text[word.start].isalnum()]
