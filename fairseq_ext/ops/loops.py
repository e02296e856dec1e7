"""The training rule: which tokens of an answer are a loop, or repetitive prose."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from fairseq_ext.ops.candidates import NO_TOKEN, count_ngrams, ngram_tokens
from fairseq_ext.repeats.loops import Word, find_loops, passages, stale_spans
from fairseq_ext.repeats.offsets import DecodedText
from fairseq_ext.repeats.prose import structured_spans

RULE_NGRAM = 8
"""So many tokens in a row make a repeat in prose, or a quotation."""

_STEPS, _DIGITS = (
    5,
    3,
)  # Without the text: the numbers that show a counter, and its greatest length.


class Tokenizer(Protocol):
    def decode(self, tokens: list[int], /) -> str: ...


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
    n, rows = RULE_NGRAM if n is None else n, tokens.cpu()
    real, (looping, prose, reply) = rows != NO_TOKEN, torch.zeros(3, *rows.shape, dtype=torch.bool)
    for row, kept in enumerate(real):
        own = rows[row, kept].tolist()
        found = _read_ids(own) if tokenizer is None else _read_text(own, tokenizer)
        looping[row, kept], prose[row, kept], reply[row, kept] = found
    looping, prose, reply = (x.to(tokens.device) for x in (looping, prose, reply))

    marked = torch.zeros_like(looping)
    for passage in (~reply, reply):
        text = tokens.long().masked_fill(~passage, NO_TOKEN)
        marked |= _repeats(text.masked_fill(~prose, NO_TOKEN), n, prompt)
        if prompt is not None:
            quoted = count_ngrams(text, n) < count_ngrams(text, n, prompt)
            looping &= ~ngram_tokens(quoted, n, text.size(1))
    return marked | looping


def _repeats(tokens: Tensor, n: int, prompt: Tensor | None) -> Tensor:
    allowed = 1 if prompt is None else count_ngrams(tokens, n, prompt).clamp(min=1)
    return ngram_tokens(count_ngrams(tokens, n) >= allowed, n, tokens.size(1))


def _read_text(tokens: list[int], tokenizer: Tokenizer) -> Tensor:
    """[3, time] whether each token is in a loop, in prose, and after the reasoning."""
    decoded = DecodedText(tokens, tokenizer.decode)
    text = decoded.text
    spans = find_loops(text, cycles_only=True), structured_spans(text), passages(text)[1:]
    found = torch.tensor([decoded.mask(each) for each in spans], dtype=torch.bool)
    found[1].logical_not_()
    return found


def _read_ids(tokens: list[int]) -> Tensor:
    """As `_read_text`, with a token for a word, and no prose."""
    found = torch.zeros(3, len(tokens), dtype=torch.bool)
    for start, end in stale_spans(_counted(tokens), cycles_only=True):
        found[0, start:end] = True
    return found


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
