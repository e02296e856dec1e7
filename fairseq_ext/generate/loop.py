"""The decoding loop, for continuations, a chat model's answers and translations alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.errors import overflow
from fairseq_ext.generate.rules import Generated, Progress, Rule
from fairseq_ext.models.protocol import Step
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.selection import among

_KEPT_SHARE = 0.9  # Dropping rows copies the cache, so it waits until this share is left.


class Stops(NamedTuple):
    length: int
    ends: tuple[int, ...] = ()
    """The tokens that end a text. Without any, every text has the whole `length`."""
    give_up: Callable[[Tensor], Tensor] | None = None
    """From [rows, time] texts so far to whether each is not worth going on with."""
    at_overflow: bool = True
    """Whether scores that are not finite are an error. fairseq's trainer skips such an update."""


def decode(
    step: Step,
    prompts: Tensor,
    pad: int,
    rule: Rule,
    stops: Stops,
    limits: Sequence[int],
    uniforms: Tensor | None,
) -> list[Generated]:
    """Each row's [length] tokens, up to its end token or its limit. Ended rows are dropped.

    In a beam, a hypothesis that has ended keeps its place and its score. The one with the best
    score a token wins.

    Args:
        prompts: [batch, time], padded on the left.
        uniforms: [batch, length], if the rule samples.
    """
    (batch, start), device = prompts.shape, prompts.device
    text = prompts
    scores = step(prompts)
    # Two more columns: padding, if the model has none, and the only choice of an ended hypothesis.
    words = scores.size(1)
    banned = words if pad == NO_TOKEN else pad
    stay = words + 1
    own = Generated.blank(prompts[:, :0], rule)
    live = torch.arange(batch, device=device)
    most = torch.tensor(limits, device=device)
    totals = torch.zeros(batch, 1, device=device)
    lengths = torch.zeros_like(live)
    done = torch.zeros_like(live, dtype=torch.bool)
    results: dict[int, Generated] = {}
    while True:
        if stops.at_overflow and not (scores.amax(dim=1).isfinite() | done).all():
            raise overflow("the model")
        if pad == NO_TOKEN or rule.beam > 1:
            scores = F.pad(scores, (0, 2), value=-torch.inf)
        if rule.beam > 1:
            scores.masked_fill_(done[:, None], -torch.inf)[:, stay].masked_fill_(done, 0)
        draws = totals[:, 0] if uniforms is None else uniforms[live, text.size(1) - start]
        progress = Progress(text.masked_fill(text == pad, banned), own.tokens, draws, totals)
        chosen, totals, parents = rule.choose(scores, progress, banned)
        chosen = chosen._replace(tokens=chosen.tokens.where(chosen.tokens < words, 0))
        rows = torch.arange(len(done), device=device) if parents is None else parents
        text = torch.cat([text[rows], chosen.tokens[:, None]], 1)
        own = own.extend(chosen, parents)
        width = totals.size(1)
        lengths = (lengths + ~done)[rows]
        done = done[rows]
        done |= among(chosen.tokens, stops.ends) | (lengths >= most[live].repeat_interleave(width))
        done |= totals.flatten() == -torch.inf
        if stops.give_up:
            done |= stops.give_up(own.tokens)

        going = ~done.view(-1, width).all(dim=1)
        is_dropping = int(going.sum()) <= _KEPT_SHARE * len(live)
        if is_dropping:
            best = (totals / lengths.view_as(totals)).argmax(dim=1)
            for place in (~going).nonzero()[:, 0].tolist():
                row = place * width + int(best[place])
                results[int(live[place])] = own.at(row, slice(int(lengths[row]))).map(torch.clone)
            if len(results) == batch:
                return [results[number] for number in range(batch)]
            kept = going.repeat_interleave(width)
            rows, text, lengths, done = (x[kept] for x in (rows, text, lengths, done))
            own = own.at(kept)
            live = live[going]
            totals = totals[going]
        if is_dropping or parents is not None:
            step.select(rows)
        scores = step(text)
