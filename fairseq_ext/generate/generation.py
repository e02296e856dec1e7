"""`generate` for one batch, and `generate_all` for any number of prompts."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from fairseq_ext.errors import InputError, overflow
from fairseq_ext.generate.captured import Replayed, replay, step_path
from fairseq_ext.generate.loop import Stops, decode
from fairseq_ext.generate.rules import Generated, Rule
from fairseq_ext.generate.steps import steps_of
from fairseq_ext.memory import in_halves
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.protocol import Autoregressive, Prompt, Steps
from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.ops.padding import padded
from fairseq_ext.ops.selection import among
from fairseq_ext.runtime.batching import by_length
from fairseq_ext.training.modes import evaluating

ANSWER_LENGTH = 400
CACHE_POSITIONS = 32768
"""Defaults: the most tokens of a chat model's answer, and the most positions of a batch."""

_MOST_PADDING = 4096  # On a CPU, so many padded positions cost about as much as a second batch.


def generate(
    model: Autoregressive,
    prompts: Tensor,
    rule: Rule,
    stops: Stops,
    uniforms: Tensor | None = None,
    sources: Tensor | None = None,
    steps: Callable[[], Steps] | None = None,
) -> Generated:
    """[batch, longest] texts, padded on the right, and decoded without gradients or dropout.

    Args:
        prompts: [batch, time], padded on the left if the model takes that.
        uniforms: [batch, `stops.length`] in [0, 1): the random draws, if the rule samples.
        sources: a translator's [batch, source] tokens.
        steps: gives the result of `steps_of`, where several batches share one.
    """
    (batch, start), device = prompts.shape, prompts.device
    if not stops.ends and start + stops.length > model.max_length:
        raise InputError(
            f"prefix and continuation need {start + stops.length - 1} positions, but the model has "
            f"{model.max_length - 1}; shorten them"
        )
    if not model.takes_left_padding:
        stops = stops._replace(length=min(stops.length, model.max_length - start))
    if rule.samples and uniforms is None:
        uniforms = torch.rand(stops.length, batch, device=device).T
    draws = None if uniforms is None else uniforms[:, : stops.length]

    def plain() -> Generated:
        sizes = (prompts != model.pad).sum(dim=1).tolist()
        limits = [min(stops.length, model.max_length - size) for size in sizes]
        prepared = steps() if steps else steps_of(model, sources is not None)
        step = prepared(start + max(limits) - 1, sources)
        found = decode(step, prompts, model.pad, rule, stops, limits, draws)
        return Generated.stack(found, model.pad)

    with evaluating(model.module):
        if not isinstance(model, FairseqModel) or stops.give_up or (stops.ends and rule.beam > 1):
            return plain()
        fast = partial(replay, model, prompts, rule, stops, draws, sources)
        found = step_path(model).run(
            device,
            working_dtype(next(model.module.parameters())),
            (rule, sources is None),
            lambda: fast().difference(model, prompts, sources),
            lambda: _finished(fast(), stops, model.pad),
            plain,
        )
    if found is None:
        raise overflow("the model")
    return found


def _finished(found: Replayed, stops: Stops, pad: int) -> Generated | None:
    """None after an overflow, which is no fault of the graph."""
    if stops.at_overflow and not found.is_finite:
        return None
    if not stops.ends:
        return found.generated
    ends = among(found.generated.tokens, stops.ends).long()
    over = ends.cumsum(dim=1) > ends
    longest = int((~over).sum(dim=1).max())
    return found.generated.map(lambda part: part.masked_fill(over, pad)[:, :longest])


def generate_all(
    model: Autoregressive,
    prompts: Sequence[Prompt],
    rule: Rule,
    stops: Stops,
    max_tokens: int = CACHE_POSITIONS,
    uniforms: Tensor | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> list[Generated]:
    """Each prompt's [length] text, from batches of like length and at most `max_tokens` positions.

    `uniforms` is [prompts, `stops.length`], so that the batches change no random draw.
    """
    device = next(model.module.parameters()).device
    results = dict[int, Generated]()
    if rule.samples and uniforms is None:
        uniforms = torch.rand(len(prompts), stops.length)
    sizes = [len(one.tokens) + len(one.source or ()) + stops.length for one in prompts]
    most_padding = _MOST_PADDING if device.type == "cpu" else None
    # Packing the weights, and merging adapters into them, takes time.
    steps = cache(partial(steps_of, model, any(one.source is not None for one in prompts)))

    def generate_batch(batch: list[int]) -> list[Generated]:
        own = [prompts[i] for i in batch]
        given = padded([one.tokens for one in own], model.pad, left=True).to(device)
        draws = None if uniforms is None else uniforms[batch].to(device)
        found = generate(model, given, rule, stops, draws, sources_of(model, own), steps)
        lengths = (found.tokens != model.pad).sum(dim=1).tolist()
        return [found.at(row, slice(length)) for row, length in enumerate(lengths)]

    for numbers, _ in by_length(sizes, max_tokens // rule.beam, most_padding):
        batch = numbers.tolist()
        results.update(zip(batch, in_halves(generate_batch, batch), strict=True))
        progress(len(batch))
    return [results[number] for number in range(len(prompts))]


def sources_of(model: Autoregressive, prompts: Sequence[Prompt]) -> Tensor | None:
    """[prompts, source] on the model's device, if it is a translator."""
    rows = [one.source for one in prompts if one.source is not None]
    return padded(rows, model.pad).to(next(model.module.parameters()).device) if rows else None
