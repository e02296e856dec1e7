"""`generate` for one batch, and `generate_all` for any number of prompts."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from fairseq_ext.errors import InputError, overflow
from fairseq_ext.generate.captured import Replayed, decode_captured, step_path
from fairseq_ext.generate.loop import Stops, choose_step_factory, decode_stepwise
from fairseq_ext.generate.rules import Generated, Rule
from fairseq_ext.memory import in_halves
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.models.protocol import Autoregressive, Prompt, StepFactory, first_weight
from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.ops.padding import padded
from fairseq_ext.ops.selection import among
from fairseq_ext.runtime.batching import by_length, by_total
from fairseq_ext.training.modes import evaluating

ANSWER_LENGTH = 400
"""The default for the most tokens of a chat model's answer."""
CACHE_POSITIONS = 32768
"""The default for the most positions of a batch."""

_MOST_PADDING = 4096  # On a CPU, so many padded positions cost about as much as a second batch.


def generate(
    model: Autoregressive,
    prompts: Tensor,
    rule: Rule,
    stops: Stops,
    uniforms: Tensor | None = None,
    sources: Tensor | None = None,
    step_factory: Callable[[], StepFactory] | None = None,
) -> Generated:
    """Decode [batch, longest] texts, padded on the right, without gradients or dropout.

    Args:
        prompts: [batch, time], padded on the left if the model takes that.
        uniforms: [batch, `stops.length`] in [0, 1): the random draws, if the rule samples.
        sources: a translator's [batch, source] tokens.
        step_factory: gives the result of `choose_step_factory`, where several batches share one.
    """
    batch, prompt_length = prompts.shape
    stops = _fit_to_positions(stops, model, prompt_length)
    if rule.samples and uniforms is None:
        uniforms = torch.rand(stops.length, batch, device=prompts.device).T
    if uniforms is not None:
        uniforms = uniforms[:, : stops.length]

    def stepwise() -> Generated:
        prompt_lengths = (prompts != model.pad).sum(dim=1).tolist()
        limits = [min(stops.length, model.max_length - length) for length in prompt_lengths]
        if step_factory is None:
            make_step = choose_step_factory(model, translates=sources is not None)
        else:
            make_step = step_factory()
        step = make_step(prompt_length + max(limits) - 1, sources)
        texts = decode_stepwise(step, prompts, model.pad, rule, stops, limits, uniforms)
        return Generated.stack(texts, model.pad)

    with evaluating(model.module):
        if not isinstance(model, FairseqModel) or not _suits_a_graph(rule, stops):
            return stepwise()
        captured = partial(decode_captured, model, prompts, rule, stops, uniforms, sources)
        generated = step_path(model).run(
            prompts.device,
            working_dtype(first_weight(model)),
            kind=(rule, sources is None),
            check=lambda: captured().difference(model, prompts, sources),
            fast=lambda: _cut_after_ends(captured(), stops, model.pad),
            plain=stepwise,
        )
    if generated is None:
        raise overflow("the model")
    return generated


def _fit_to_positions(stops: Stops, model: Autoregressive, prompt_length: int) -> Stops:
    """Shorten texts that may end to the model's positions, and refuse others that do not fit."""
    room = model.max_length - prompt_length
    if not stops.ends and stops.length > room:
        raise InputError(
            f"prefix and continuation need {prompt_length + stops.length - 1} positions, but the "
            f"model has {model.max_length - 1}; shorten them"
        )
    if model.takes_left_padding:  # Each row has its own room.
        return stops
    return stops._replace(length=min(stops.length, room))


def _suits_a_graph(rule: Rule, stops: Stops) -> bool:
    """Whether a graph can do this search. It cannot ask the host, or hold an ended hypothesis."""
    if stops.give_up:
        return False
    return rule.beam == 1 or not stops.ends


def _cut_after_ends(replayed: Replayed, stops: Stops, pad: int) -> Generated | None:
    """Return the texts up to their first end token, or None after an overflow.

    It raises no error for that, since an overflow is no fault of the graph.
    """
    if stops.at_overflow and not replayed.is_finite:
        return None
    if not stops.ends:
        return replayed.generated
    ends = among(replayed.generated.tokens, stops.ends).long()
    is_past_end = ends.cumsum(dim=1) > ends
    longest = int((~is_past_end).sum(dim=1).max())
    return replayed.generated.map(lambda part: part.masked_fill(is_past_end, pad)[:, :longest])


def generate_all(
    model: Autoregressive,
    prompts: Sequence[Prompt],
    rule: Rule,
    stops: Stops,
    max_tokens: int = CACHE_POSITIONS,
    uniforms: Tensor | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> list[Generated]:
    """Decode each prompt's [length] text, in batches of like length.

    Args:
        max_tokens: the most positions of a batch.
        uniforms: [prompts, `stops.length`], so that the batches change no random draw.
        progress: it is called with the number of prompts of each batch that is done.
    """
    device = first_weight(model).device
    if rule.samples and uniforms is None:
        uniforms = torch.rand(len(prompts), stops.length)
    translates = any(prompt.source is not None for prompt in prompts)
    # Packing the weights, and merging adapters into them, takes time. So the batches share that.
    step_factory = cache(partial(choose_step_factory, model, translates))

    def generate_batch(numbers: list[int]) -> list[Generated]:
        batch = [prompts[number] for number in numbers]
        tokens = padded([prompt.tokens for prompt in batch], model.pad, left=True).to(device)
        draws = None if uniforms is None else uniforms[numbers].to(device)
        sources = padded_sources(model, batch)
        texts = generate(model, tokens, rule, stops, draws, sources, step_factory)
        lengths = (texts.tokens != model.pad).sum(dim=1).tolist()
        return [texts.at(row, slice(length)) for row, length in enumerate(lengths)]

    sizes = [len(prompt.tokens) + prompt.source_length + stops.length for prompt in prompts]
    results: dict[int, Generated] = {}
    for numbers in _plan_batches(model, sizes, max_tokens // rule.beam):
        results.update(zip(numbers, in_halves(generate_batch, numbers), strict=True))
        progress(len(numbers))
    return [results[number] for number in range(len(prompts))]


def _plan_batches(model: Autoregressive, sizes: list[int], budget: int) -> list[list[int]]:
    """Put texts of these sizes into batches of at most `budget` positions, the longest first."""
    if isinstance(model, HuggingFaceModel) and model.decodes_unpadded:
        order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
        sorted_sizes = [sizes[number] for number in order]
        return [order[rows] for rows in by_total(sorted_sizes, budget)]
    most_padding = _MOST_PADDING if first_weight(model).is_cpu else None
    return [rows.tolist() for rows, _ in by_length(sizes, budget, most_padding)]


def padded_sources(model: Autoregressive, prompts: Sequence[Prompt]) -> Tensor | None:
    """Return the [prompts, source] tokens on the model's device, if it is a translator."""
    sources = [prompt.source for prompt in prompts if prompt.source is not None]
    if not sources:
        return None
    return padded(sources, model.pad).to(first_weight(model).device)
