"""The decoding loop, for continuations, a chat model's answers and translations alike.

Its step runs on the model's KV cache if that has proved right, and else without one.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_ext.errors import overflow
from fairseq_ext.generate.rules import Generated, Progress, Rule
from fairseq_ext.gpu.guard import TOLERANCES, relative_difference, summarize_error
from fairseq_ext.models.protocol import Autoregressive, Step, StepFactory, first_weight
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.selection import among

logger = logging.getLogger(__name__)

_KEPT_SHARE = 0.9  # Dropping rows copies the cache, so it waits until this share is left.
_DOUBLE_TOLERANCE = 1e-6  # `TOLERANCES` has only the precisions of a GPU.
_SPECIAL_TOKENS = 4  # Every fairseq dictionary starts with so many, padding among them.

_has_sound_cache: WeakKeyDictionary[nn.Module, dict[torch.device, bool]] = WeakKeyDictionary()


class Stops(NamedTuple):
    """When decoding stops."""

    length: int
    """The most tokens that a text gets."""
    ends: tuple[int, ...] = ()
    """The tokens that end a text. Without any, every text has the whole `length`."""
    give_up: Callable[[Tensor], Tensor] | None = None
    """From [rows, time] texts so far to whether each is not worth going on with."""
    at_overflow: bool = True
    """Whether scores that are not finite are an error. fairseq's trainer skips such an update."""


def decode_stepwise(
    step: Step,
    prompts: Tensor,
    pad: int,
    rule: Rule,
    stops: Stops,
    limits: Sequence[int],
    uniforms: Tensor | None,
) -> list[Generated]:
    """Return each prompt's [length] text, up to its end token or its limit.

    Prompts whose texts have ended are dropped from the batch. In a beam, a hypothesis that has
    ended keeps its place and its score. The one with the best score a token wins.

    Args:
        prompts: [batch, time], padded on the left.
        limits: the most tokens of each prompt's text.
        uniforms: [batch, length], if the rule samples.
    """
    scores = step(prompts)
    search = _Search(prompts, pad, rule, stops, limits, uniforms)
    results: dict[int, Generated] = {}
    while True:
        rows = search.add_token(scores)
        is_going = search.is_going()
        if int(is_going.sum()) <= _KEPT_SHARE * len(is_going):
            results.update(search.best_texts(~is_going))
            if len(results) == len(prompts):
                return [results[number] for number in range(len(prompts))]
            kept_rows = search.keep(is_going)
            step.select(rows[kept_rows])
        elif search.has_reordered:
            step.select(rows)
        scores = step(search.text)


class _Search:
    """The texts of the prompts that are still being decoded.

    A row is one hypothesis. Each prompt has the same number of rows, which lie together.
    """

    def __init__(
        self,
        prompts: Tensor,
        pad: int,
        rule: Rule,
        stops: Stops,
        limits: Sequence[int],
        uniforms: Tensor | None,
    ) -> None:
        batch, self._prompt_length = prompts.shape
        device = prompts.device
        self._pad = pad
        self._rule = rule
        self._stops = stops
        self._limits = torch.tensor(limits, device=device)
        self._uniforms = uniforms

        self._numbers = torch.arange(batch, device=device)  # [prompts], their places in the batch
        self._totals = torch.zeros(batch, 1, device=device)  # [prompts, hypotheses]
        self.text = prompts  # [rows, time], with the prompt
        self._generated = Generated.empty_like(prompts[:, :0], rule)  # The same without it.
        self._lengths = torch.zeros_like(self._numbers)  # [rows]
        self._has_ended = torch.zeros_like(self._numbers, dtype=torch.bool)  # [rows]
        self.has_reordered = False

    @property
    def _hypotheses(self) -> int:
        return self._totals.size(1)

    def add_token(self, scores: Tensor) -> Tensor:
        """Extend the texts by [rows, vocabulary] logits, and return the row that each continues."""
        if self._stops.at_overflow:
            is_sound = scores.amax(dim=1).isfinite() | self._has_ended
            if not is_sound.all():
                raise overflow("the model")
        chosen, parents = self._choose(scores)
        self.has_reordered = parents is not None
        rows = torch.arange(len(self.text), device=scores.device) if parents is None else parents

        self.text = torch.cat([self.text[rows], chosen.tokens[:, None]], dim=1)
        self._generated = self._generated.extend(chosen, parents)
        is_growing = ~self._has_ended
        self._lengths = (self._lengths + is_growing)[rows]

        limits = self._limits[self._numbers].repeat_interleave(self._hypotheses)
        self._has_ended = self._has_ended[rows]
        self._has_ended |= among(chosen.tokens, self._stops.ends) | (self._lengths >= limits)
        self._has_ended |= self._totals.flatten() == -torch.inf
        if self._stops.give_up:
            self._has_ended |= self._stops.give_up(self._generated.tokens)
        return rows

    def _choose(self, scores: Tensor) -> tuple[Generated, Tensor | None]:
        """Apply the rule, and return its [rows] choices and, in a beam, their parents."""
        # Two more columns: padding, if the model has none, and an ended hypothesis's only choice.
        words = scores.size(1)
        padding_column = words if self._pad == NO_TOKEN else self._pad
        stay_column = words + 1
        has_beam = self._rule.beam > 1
        if self._pad == NO_TOKEN or has_beam:
            scores = F.pad(scores, (0, 2), value=-torch.inf)
        if has_beam:
            scores.masked_fill_(self._has_ended[:, None], -torch.inf)
            scores[:, stay_column].masked_fill_(self._has_ended, 0)

        if self._uniforms is None:
            uniforms = self._totals[:, 0]  # The rule does not read them.
        else:
            uniforms = self._uniforms[self._numbers, self.text.size(1) - self._prompt_length]
        text = self.text.masked_fill(self.text == self._pad, padding_column)
        progress = Progress(text, self._generated.tokens, uniforms, self._totals)
        choice = self._rule.choose(scores, progress, padding_column)
        self._totals = choice.totals

        tokens = choice.chosen.tokens
        readable = tokens.where(tokens < words, 0)  # The model knows nothing of the extra columns.
        return choice.chosen._replace(tokens=readable), choice.parents

    def is_going(self) -> Tensor:
        """Return [prompts] booleans, true where a hypothesis has not ended."""
        return ~self._has_ended.view(-1, self._hypotheses).all(dim=1)

    def best_texts(self, wanted: Tensor) -> dict[int, Generated]:
        """Return the best hypothesis of the [prompts] that are wanted, by place in the batch."""
        mean_scores = self._totals / self._lengths.view_as(self._totals)
        best = mean_scores.argmax(dim=1)
        texts = {}
        for prompt in wanted.nonzero()[:, 0].tolist():
            row = prompt * self._hypotheses + int(best[prompt])
            length = int(self._lengths[row])
            number = int(self._numbers[prompt])
            texts[number] = self._generated.at(row, slice(length)).map(torch.clone)
        return texts

    def keep(self, kept: Tensor) -> Tensor:
        """Drop all but the [prompts] that are kept, and return the same marks for the [rows]."""
        kept_rows = kept.repeat_interleave(self._hypotheses)
        self.text = self.text[kept_rows]
        self._generated = self._generated.at(kept_rows)
        self._lengths = self._lengths[kept_rows]
        self._has_ended = self._has_ended[kept_rows]
        self._numbers = self._numbers[kept]
        self._totals = self._totals[kept]
        return kept_rows


def choose_step_factory(model: Autoregressive, translates: bool) -> StepFactory:
    """Return what makes the model's steps: on its KV cache, unless that gives wrong logits.

    The cache is tried at the first use on each device. Gradients and dropout must be off.
    """
    device = first_weight(model).device
    is_sound = _has_sound_cache.setdefault(model.module, {})
    if device not in is_sound:
        # Rounding is no fault of the cache, so the check takes the weights' full precision.
        with torch.autocast(device.type, enabled=False):
            fault = _find_cache_fault(model, translates)
        is_sound[device] = fault is None
        if fault is not None:
            logger.warning("this model decodes without a cache, which is slow (%s)", fault)
    if is_sound[device]:
        return model.cached_steps()
    return partial(_UncachedStep, model)


class _UncachedStep:
    """A `Step` that reads the whole text each time."""

    def __init__(self, model: Autoregressive, _capacity: int, sources: Tensor | None) -> None:
        self._model = model
        self._memory = model.encode(sources)

    def __call__(self, tokens: Tensor) -> Tensor:
        # A row that has ended may grow past the model's positions before it is dropped.
        positions = self._model.max_length - 1
        features = self._model.features(tokens[:, -positions:], self._memory)
        return self._model.logits(features[:, -1]).float()

    def select(self, rows: Tensor) -> None:
        if self._memory is not None:
            self._memory = self._memory.select(rows)


def _find_cache_fault(model: Autoregressive, translates: bool) -> str | None:
    """Say how the model's cached steps differ from uncached ones, if they do."""
    try:
        found = _trial_logits(model, model.cached_steps(), translates)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Some models have no cache, or one of their own kind.
        return summarize_error(error)
    expected = _trial_logits(model, partial(_UncachedStep, model), translates)
    gap = relative_difference(found, expected)
    if gap > TOLERANCES.get(first_weight(model).dtype, _DOUBLE_TOLERANCE):
        return f"off by {gap:.2g}"
    return None


def _trial_logits(model: Autoregressive, make_step: StepFactory, translates: bool) -> Tensor:
    """Return the centred logits of a trial with padding, several steps and a dropped row.

    The tokens are from the middle of the vocabulary. Its ends hold special tokens that training
    hardly saw, on which a model can magnify rounding a hundredfold.
    """
    batch = 3
    prompt_length = 4
    length = 6
    device = first_weight(model).device
    words = model.vocabulary_size
    # A cycle that is one longer than a row makes the rows differ.
    offsets = torch.arange(batch * length, device=device).view(batch, length) % (length + 1)
    tokens = (words // 2 + offsets) % words
    sources = tokens[:, :3] % _SPECIAL_TOKENS if translates else None
    if model.takes_left_padding:
        tokens[1, :2] = model.pad
    kept_rows = torch.tensor([1, 2], device=device)

    step = make_step(length, sources)
    each_step = [step(tokens[:, :prompt_length])[kept_rows]]
    step.select(kept_rows)
    for end in range(prompt_length + 1, length + 1):
        each_step.append(step(tokens[kept_rows, :end]))
    logits = torch.cat(each_step)
    return logits - logits.mean(dim=1, keepdim=True)
