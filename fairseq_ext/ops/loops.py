"""The training rule: which tokens of an answer are a loop, or repetitive prose."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fairseq_ext.ops.padding import NO_TOKEN
from fairseq_ext.ops.repetition import count_ngrams, ngram_tokens
from fairseq_ext.repeats.loops import find_loops, find_runs, split_passages, stale_spans
from fairseq_ext.repeats.offsets import DecodedText
from fairseq_ext.repeats.prose import structured_spans
from fairseq_ext.repeats.words import Span, Word

RULE_NGRAM = 8
"""So many tokens in a row make a repeat in prose, or a quotation."""

_COUNTER_STEPS = 5  # Without the text, so many numbers in a row show a counter.
_COUNTER_DIGITS = 3  # The most tokens of such a counter.
_DIGIT_SPREAD = 9  # The id of a digit is at most so far from that of any other.

_Neighbors = tuple[int, int]
"""The tokens before and after a place."""


class Tokenizer(Protocol):
    def decode(self, tokens: list[int], /) -> str: ...


class _PartMasks(NamedTuple):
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
        return _unquoted_repeats(tokens, n, prompt)
    if n is None:
        n = RULE_NGRAM
    parts = _classify_batch(tokens, prompt, tokenizer)

    marked = parts.run
    looping = parts.loop
    # A reply may say again what its reasoning has said, so each is searched alone.
    for in_passage in (~parts.reply, parts.reply):
        passage = tokens.long().masked_fill(~in_passage, NO_TOKEN)
        prose = passage.masked_fill(~parts.prose, NO_TOKEN)
        marked = marked | _unquoted_repeats(prose, n, prompt)
        if prompt is not None:
            is_quoted = count_ngrams(passage, n) < count_ngrams(passage, n, prompt)
            looping = looping & ~ngram_tokens(is_quoted, n, passage.size(1))
    return marked | looping


def _unquoted_repeats(tokens: Tensor, n: int, prompt: Tensor | None) -> Tensor:
    """Mark the n-grams that have come before, and more often than the prompt has them."""
    allowed = 1 if prompt is None else count_ngrams(tokens, n, prompt).clamp(min=1)
    is_repeat = count_ngrams(tokens, n) >= allowed
    return ngram_tokens(is_repeat, n, tokens.size(1))


def _classify_batch(
    tokens: Tensor, prompt: Tensor | None, tokenizer: Tokenizer | None
) -> _PartMasks:
    """Return [batch, time] masks of [batch, time] answers, which are read one by one on the CPU."""
    answers = tokens.cpu()
    prompts = answers[:, :0] if prompt is None else prompt.cpu()
    # All masks share one tensor, so that they go to the device in one copy.
    masks = torch.zeros(len(_PartMasks._fields), *answers.shape, dtype=torch.bool)
    for row, (answer, own_prompt) in enumerate(zip(answers, prompts, strict=True)):
        real = answer != NO_TOKEN
        answer_ids = answer[real].tolist()
        if tokenizer is None:
            parts = _classify_ids(answer_ids)
        else:
            prompt_ids = own_prompt[own_prompt != NO_TOKEN].tolist()
            parts = _classify_text(answer_ids, prompt_ids, tokenizer)
        masks[:, row, real] = torch.stack(parts)
    loop, run, prose, reply = masks.to(tokens.device)
    return _PartMasks(loop=loop, run=run, prose=prose, reply=reply)


def _classify_text(tokens: list[int], prompt: list[int], tokenizer: Tokenizer) -> _PartMasks:
    """Return the [time] masks of one answer, from its text."""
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
        prompt_text = tokenizer.decode(prompt)
        runs = [run for run in runs if text[run.start : run.end] not in prompt_text]
    after_reasoning = split_passages(text)[1:]
    return _PartMasks(loop=loop, run=mask(runs), prose=prose, reply=mask(after_reasoning))


def _classify_ids(tokens: list[int]) -> _PartMasks:
    """Return the [time] masks of one answer without its text: a token is a word, and not prose."""
    nothing = torch.zeros(len(tokens), dtype=torch.bool)
    loop = nothing.clone()
    for start, end in stale_spans(_words_of_ids(tokens), cycles_only=True):
        loop[start:end] = True
    return _PartMasks(loop=loop, run=nothing, prose=nothing, reply=nothing)


def _words_of_ids(tokens: list[int]) -> Iterator[Word]:
    """Yield each token as a word, but all the counters of a list as one and the same word."""
    digit_ids = _find_counters(tokens)
    start = 0
    while start < len(tokens):
        length = _counter_length(tokens, start, digit_ids) if digit_ids else 0
        if length:
            yield Word(start, start + length, "counter")
            start += length
        else:
            yield Word(start, start + 1, tokens[start])
            start += 1


def _find_counters(tokens: list[int]) -> dict[_Neighbors, range]:
    """Find the pairs of tokens between which numbers count up, and the ids that digits may have.

    Most vocabularies give the digits consecutive ids, so a list's numbers count up by id. Where
    they do so between the same two tokens, any number between those two is a counter.
    """
    between: dict[_Neighbors, list[int]] = {}
    digit_ids: dict[_Neighbors, range] = {}
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        seen = between.setdefault((before, after), [])
        seen.append(token)
        counting_up = list(range(token - _COUNTER_STEPS + 1, token + 1))
        if seen[-_COUNTER_STEPS:] == counting_up:
            near_ids = range(token - _DIGIT_SPREAD, token + _DIGIT_SPREAD + 1)
            digit_ids.setdefault((before, after), near_ids)
    return digit_ids


def _counter_length(tokens: list[int], start: int, digit_ids: dict[_Neighbors, range]) -> int:
    """Return how many tokens the counter at `start` has, or 0 if none starts there."""
    if start == 0:
        return 0
    for length in range(1, _COUNTER_DIGITS + 1):
        end = start + length
        if end >= len(tokens):
            break
        digits = digit_ids.get((tokens[start - 1], tokens[end]))
        if digits is None:
            continue
        if length == 1 or all(token in digits for token in tokens[start:end]):
            return length
    return 0
