"""The training rule: which tokens of an answer are a loop, or repetitive prose."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fairseq_ext.ops.candidates import NO_TOKEN, count_ngrams, ngram_tokens
from fairseq_ext.repeats.loops import find_loops, passages, stale_spans
from fairseq_ext.repeats.offsets import DecodedText
from fairseq_ext.repeats.prose import structured_spans
from fairseq_ext.repeats.runs import find_runs
from fairseq_ext.repeats.words import Span, Word

RULE_NGRAM = 8
"""So many tokens in a row make a repeat in prose, or a quotation."""

_STEPS = 5  # Without the text, so many numbers in a row show a counter.
_DIGITS = 3  # The most tokens of such a counter.


class Tokenizer(Protocol):
    def decode(self, tokens: list[int], /) -> str: ...


class _Reading(NamedTuple):
    """Masks that say what each token is part of."""

    loop: Tensor
    run: Tensor
    """A run of white space, or of one sign or syllable, that the prompt does not hold."""
    prose: Tensor
    reply: Tensor
    """What follows the reasoning."""


def loop_mask(
    tokens: Tensor,
    n: int | None = None,
    *,
    prompt: Tensor | None = None,
    tokenizer: Tokenizer | None = None,
) -> Tensor:
    """Mark the tokens of loops, and of each n-gram of prose that has occurred before.

    Args:
        tokens: [batch, time] answers, with `NO_TOKEN` for padding.
        n: the length of a repeat in prose; 8 by default.
        prompt: [batch, prompt time], with `NO_TOKEN` for padding. An answer may hold an n-gram as
            often as its prompt does, since that is a quotation.
        tokenizer: it gives the text, which tells prose from JSON, tables and code. Without it,
            only loops are marked; or, if `n` is given, every text is taken for prose.

    Returns:
        [batch, time] booleans.
    """
    if tokenizer is None and n is not None:
        return _repeats(tokens, n, prompt)
    if n is None:
        n = RULE_NGRAM
    reading = _read_rows(tokens, prompt, tokenizer)

    marked = reading.run
    looping = reading.loop
    for passage in (~reading.reply, reading.reply):
        text = tokens.long().masked_fill(~passage, NO_TOKEN)
        marked = marked | _repeats(text.masked_fill(~reading.prose, NO_TOKEN), n, prompt)
        if prompt is not None:
            quoted = count_ngrams(text, n) < count_ngrams(text, n, prompt)
            looping = looping & ~ngram_tokens(quoted, n, text.size(1))
    return marked | looping


def _repeats(tokens: Tensor, n: int, prompt: Tensor | None) -> Tensor:
    """Mark the n-grams that have come before, and more often than the prompt has them."""
    allowed = 1 if prompt is None else count_ngrams(tokens, n, prompt).clamp(min=1)
    return ngram_tokens(count_ngrams(tokens, n) >= allowed, n, tokens.size(1))


def _read_rows(tokens: Tensor, prompt: Tensor | None, tokenizer: Tokenizer | None) -> _Reading:
    """Read [batch, time] answers one by one on the CPU, for [batch, time] masks on their device."""
    rows = tokens.cpu()
    if prompt is None:
        prompt = rows[:, :0]
    masks = torch.zeros(len(_Reading._fields), *rows.shape, dtype=torch.bool)
    for place, (row, asked) in enumerate(zip(rows, prompt.cpu(), strict=True)):
        real = row != NO_TOKEN
        if tokenizer is None:
            reading = _read_ids(row[real].tolist())
        else:
            reading = _read_text(row[real].tolist(), asked[asked != NO_TOKEN].tolist(), tokenizer)
        masks[:, place, real] = torch.stack(reading)
    return _Reading(*masks.to(tokens.device))


def _read_text(tokens: list[int], prompt: list[int], tokenizer: Tokenizer) -> _Reading:
    """Read the text of one answer, for [time] masks."""
    decoded = DecodedText(tokens, tokenizer.decode)
    text = decoded.text

    def mask(spans: Iterable[Span]) -> Tensor:
        return torch.tensor(decoded.mask(spans), dtype=torch.bool)

    prose = ~mask(structured_spans(text))
    loop = mask(find_loops(text))
    # Right code may hold a long block twice, so outside prose a loop must also go round.
    if (loop & ~prose).any():
        loop &= prose | mask(find_loops(text, cycles_only=True))

    # An indented prompt has many n-grams of spaces, so only a run that it holds whole is quoted.
    runs = list(find_runs(text))
    if runs:
        asked = tokenizer.decode(prompt)
        runs = [run for run in runs if text[run.start : run.end] not in asked]
    return _Reading(loop=loop, run=mask(runs), prose=prose, reply=mask(passages(text)[1:]))


def _read_ids(tokens: list[int]) -> _Reading:
    """Read one answer without its text, for [time] masks. A token is a word, and none is prose."""
    nothing = torch.zeros(len(tokens), dtype=torch.bool)
    loop = nothing.clone()
    for start, end in stale_spans(_counted(tokens), cycles_only=True):
        loop[start:end] = True
    return _Reading(loop=loop, run=nothing, prose=nothing, reply=nothing)


def _counted(tokens: list[int]) -> Iterator[Word]:
    """Most vocabularies give the digits consecutive ids, so a list's numbers count up by id.

    Where they do so between the same two tokens, any number between those two is a counter.
    """
    fillers: dict[tuple[int, int], list[int]] = {}
    digits: dict[tuple[int, int], range] = {}
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        seen = fillers.setdefault((before, after), [])
        seen.append(token)
        if seen[-_STEPS:] == list(range(token - _STEPS + 1, token + 1)):
            digits.setdefault((before, after), range(token - 9, token + 10))

    def is_counter(start: int, end: int) -> bool:
        near = digits.get((tokens[start - 1], tokens[end])) if start and end < len(tokens) else None
        return near is not None and (end == start + 1 or all(t in near for t in tokens[start:end]))

    start = 0
    while start < len(tokens):
        end = next((start + n for n in range(1, _DIGITS + 1) if is_counter(start, start + n)), 0)
        yield Word(start, end or start + 1, "counter" if end else tokens[start])
        start = end or start + 1
