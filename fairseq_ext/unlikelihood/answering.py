"""Decoding texts that end by themselves: a chat model's answers, or translations."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_ext.errors import overflow
from fairseq_ext.hf.decoder import CausalDecoder
from fairseq_ext.hf.stepping import Step, steppers
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.selection import among
from fairseq_ext.training.modes import evaluating
from fairseq_ext.unlikelihood.search import TEXT, Progress, Rule, first_record

ANSWER_LENGTH, CACHE_POSITIONS = 400, 32768
"""Defaults: the most tokens of an answer, and the most positions of a batch."""

_KEPT_SHARE = 0.9  # Dropping rows copies the cache, so it waits until this share is left.
_MOST_PADDING = 4096  # On a CPU, so many padded positions cost about as much as a second batch.


class Stops(NamedTuple):
    ends: tuple[int, ...]
    """The tokens that end a text."""
    length: int
    give_up: Callable[[Tensor], Tensor] | None = None
    """From [rows, time] texts so far to whether each is not worth going on with."""


def padded(rows: Sequence[Sequence[int]], left: bool = False) -> Tensor:
    """[rows, longest], filled up with `NO_TOKEN`."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, True, NO_TOKEN, "left" if left else "right")


def answer_prompts(
    decoder: CausalDecoder,
    prompts: Sequence[list[int]],
    rule: Rule,
    stops: Stops,
    max_tokens: int,
    uniforms: Tensor | None = None,
) -> Iterator[tuple[int, Tensor]]:
    """Each prompt's number and its [lines, length] record, batch after batch.

    Args:
        max_tokens: the most positions of a batch's cache.
        uniforms: [prompts, `stops.length`] the random draws, if the rule samples.
    """
    device, sizes = next(decoder.parameters()).device, [len(prompt) for prompt in prompts]
    if rule.samples and uniforms is None:
        uniforms = torch.rand(len(prompts), stops.length)
    with evaluating(decoder):
        stepper = steppers(decoder)
    for batch in like_sizes(sizes, stops.length, max_tokens // rule.beam, device):
        given = padded([prompts[i] for i in batch], left=True).to(device)
        limits = [min(stops.length, decoder.max_positions() - sizes[i]) for i in batch]
        draws = None if uniforms is None else uniforms[batch].to(device)
        with evaluating(decoder):
            records = decode(
                stepper(given.size(1) + max(limits)), given, rule, stops, limits, draws
            )
        yield from zip(batch, records, strict=True)


def like_sizes(
    sizes: Sequence[int], added: int, max_tokens: int, device: torch.device
) -> Iterator[list[int]]:
    """Batches of rows that will grow by `added`, the longest first. A long row may be alone."""
    batch: list[int] = []
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        if batch:
            width, count = sizes[batch[0]], len(batch) + 1
            padding = width * count - sizes[row] - sum(sizes[i] for i in batch)
            wasteful = device.type == "cpu" and padding > _MOST_PADDING
            if wasteful or (width + added) * count > max_tokens:
                yield batch
                batch = []
        batch.append(row)
    if batch:
        yield batch


def decode(
    step: Step,
    prompts: Tensor,
    rule: Rule,
    stops: Stops,
    limits: Sequence[int],
    uniforms: Tensor | None,
) -> list[Tensor]:
    """Each row's [lines, length] record, up to its end token or its limit. Ended rows are dropped.

    In a beam, a hypothesis that has ended keeps its place and its score. The one with the best
    score a token wins.

    Args:
        prompts: [batch, time], padded on the left with `NO_TOKEN`.
        uniforms: [batch, length], if the rule samples.
    """
    (batch, start), device = prompts.shape, prompts.device
    scores = step(prompts)
    # Two more columns: the rules' padding, and the only choice of a hypothesis that has ended.
    pad, stay = scores.size(1), scores.size(1) + 1
    record = first_record(prompts.masked_fill(prompts == NO_TOKEN, pad), rule, pad)
    live, most = torch.arange(batch, device=device), torch.tensor(limits, device=device)
    totals = torch.zeros(batch, 1, device=device)
    lengths, done = torch.zeros_like(live), torch.zeros_like(live, dtype=torch.bool)
    results: dict[int, Tensor] = {}
    while True:
        if not (scores.amax(dim=1).isfinite() | done).all():
            raise overflow("the model")
        scores = F.pad(scores, (0, 2), value=-torch.inf)
        if rule.beam > 1:
            scores.masked_fill_(done[:, None], -torch.inf)[:, stay].masked_fill_(done, 0)
        draws = totals[:, 0] if uniforms is None else uniforms[live, record.size(2) - start]
        choice = rule.choose(scores, Progress(record, draws, totals), pad)
        record, totals = choice.extend(record), choice.totals
        record[..., -1].clamp_(max=pad)
        rows = torch.arange(len(done), device=device) if choice.parents is None else choice.parents
        lengths, done = (lengths + ~done)[rows], done[rows]
        width, own = totals.size(1), record[:, TEXT, start:]
        done |= among(own[:, -1], stops.ends) | (lengths >= most[live].repeat_interleave(width))
        done |= totals.flatten() == -torch.inf
        if stops.give_up:
            done |= stops.give_up(own)

        going = ~done.view(-1, width).all(dim=1)
        is_dropping = int(going.sum()) <= _KEPT_SHARE * len(live)
        if is_dropping:
            best = (totals / lengths.view_as(totals)).argmax(dim=1)
            for place in (~going).nonzero()[:, 0].tolist():
                row = place * width + best[place]
                results[int(live[place])] = record[row, :, start : start + lengths[row]].clone()
            if len(results) == batch:
                return [results[number] for number in range(batch)]
            kept = going.repeat_interleave(width)
            rows, record, lengths, done = (x[kept] for x in (rows, record, lengths, done))
            live, totals = live[going], totals[going]
        if is_dropping or choice.parents is not None:
            step.select(rows)
        text = record[:, TEXT].masked_fill(record[:, TEXT] == pad, NO_TOKEN)
        text[:, start:].clamp_(min=0)
        scores = step(text)
