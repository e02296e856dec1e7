"""Generating on a GPU: one step of fixed shape, captured as a CUDA graph and replayed."""

from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import Generated, Progress, Rule
from fairseq_ext.gpu.graphs import Graphs, bucket_size, writable_no_grad
from fairseq_ext.gpu.guard import FastPath, relative_difference
from fairseq_ext.models.fairseq import DirectModel, FairseqModel
from fairseq_ext.models.protocol import first_weight
from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.ops.selection import among
from fairseq_ext.transformer.attention import KVCache
from fairseq_ext.transformer.direct import Memory
from fairseq_ext.transformer.kernels import JoinedKernels
from fairseq_ext.transformer.weight_sharing import WeightState

_ALIGNMENT = 16  # Attention would pad a mask of any other length at each step.
_END_CHECKS = 8  # Each look at whether all texts have ended makes the host wait.
_LEAST_STEPS_BETWEEN_CHECKS = 8


class _Buffers:
    """The state of one shape, and the step that is captured on it.

    Each step shifts the texts to the left, so that a rule always finds the latest token last.
    """

    def __init__(
        self,
        model: DirectModel,
        rule: Rule,
        prompts: Tensor,
        length: int,
        memory: Memory | None,
        graphs: Graphs["_Buffers"],
    ) -> None:
        batch, prompt_length = prompts.shape
        rows = batch * rule.beam
        positions = prompt_length + length - 1
        self._model = model
        self._rule = rule
        self._length = length
        self._text = prompts.new_empty(rows, prompt_length + length)
        self.generated = Generated.empty_like(self._text[:, prompt_length:], rule)
        self._totals = torch.empty(batch, rule.beam, device=prompts.device)
        self.peaks = self._totals.new_empty(rows)  # Sums of best scores, which show an overflow.
        self._uniforms = self._totals.new_zeros(batch, positions)
        self._position = prompts.new_empty(1)
        aligned_positions = positions + -positions % _ALIGNMENT
        self._past = model.new_cache(rows, aligned_positions)
        state = [
            self._text,
            *self.generated.parts(),
            self._totals,
            self.peaks,
            self._position,
            self._past,
        ]
        self._memory = None
        if memory is not None:
            self._memory = Memory(torch.empty_like(memory.states), torch.empty_like(memory.real))
            state += [self._memory.states, self._memory.real]
        self.start(prompts, uniforms=None, memory=memory)
        self.step = graphs.capture(self._step, state)

    def start(self, prompts: Tensor, uniforms: Tensor | None, memory: Memory | None) -> None:
        """Read all of each prompt but its last token, with which the first step begins."""
        pad = self._model.pad
        last_position = prompts.size(1) - 1
        text = F.pad(prompts, (self._length, 0), value=pad)
        self._text.unflatten(0, (-1, self._rule.beam)).copy_(text[:, None])
        for part in self.generated.parts():
            part.fill_(pad)
        self._totals.fill_(-torch.inf)
        self._totals[:, 0].zero_()  # A beam starts with one hypothesis.
        self.peaks.zero_()
        self._position.fill_(last_position)
        if uniforms is not None:
            self._uniforms[:, last_position:].copy_(uniforms)
        if memory is not None:
            assert self._memory is not None
            self._memory.states.copy_(memory.states)
            self._memory.real.copy_(memory.real)
        self._past.zero_()  # An overflow from an earlier text would get past the mask.
        if last_position > 0:
            self._prefill(prompts[:, :last_position])

    def _prefill(self, tokens: Tensor) -> None:
        """Put [batch, time] tokens into the cache of each prompt's hypotheses."""
        beam = self._rule.beam
        past = self._past.unflatten(1, (-1, beam))  # [parts, batch, beam, positions, width]
        places = torch.arange(tokens.size(1), device=tokens.device)[None]
        cache = KVCache(places, past[:, :, 0].unbind(), in_place=True)
        self._model.features(tokens, self._memory, cache)
        if beam > 1:
            past[:, :, 1:].copy_(past[:, :, :1])

    def _step(self) -> list[Tensor]:
        """Add one token to each row, and give the features [rows, width] behind it."""
        model = self._model
        cache = KVCache(self._position[None], self._past.unbind(), in_place=True)
        features = model.features(self._text[:, -1:], self._memory, cache)[:, 0]
        scores = model.logits(features).float()
        self.peaks.add_(scores.amax(dim=1))

        uniforms = self._uniforms
        if self._rule.samples:
            uniforms = uniforms.index_select(1, self._position)
        progress = Progress(self._text, self.generated.tokens, uniforms[:, 0], self._totals)
        choice = self._rule.choose(scores, progress, model.pad)

        _shift_in(self.generated, choice.chosen, choice.parents)
        _shift_in(Generated(self._text), Generated(choice.chosen.tokens), choice.parents)
        if choice.parents is not None:
            self._totals.copy_(choice.totals)
            self._past.copy_(self._past.index_select(1, choice.parents))
            features = features.index_select(0, choice.parents)
        self._position.add_(1)
        return [features]


def _shift_in(buffers: Generated, chosen: Generated, parents: Tensor | None) -> None:
    """Shift [rows, time] texts to the left in place, and put the [rows] choices last."""
    without_first = buffers.map(lambda part: part[:, 1:])
    shifted = without_first.extend(chosen, parents)
    for buffer, part in zip(buffers.parts(), shifted.parts(), strict=True):
        buffer.copy_(part)


class _ModelGraphs:
    """What is kept for one model, in one precision, until its weights move."""

    def __init__(self, model: FairseqModel, positions: int, dtype: torch.dtype) -> None:
        self.weights = WeightState(model.module, in_place=True)
        self.positions = positions
        self.kernels = JoinedKernels(dtype)
        self.model = DirectModel(model.module, self.kernels, positions)
        self.graphs: Graphs[_Buffers] = Graphs(first_weight(model).device)


_graphs: WeakKeyDictionary[nn.Module, dict[torch.dtype, _ModelGraphs]] = WeakKeyDictionary()
_paths: WeakKeyDictionary[nn.Module, FastPath] = WeakKeyDictionary()


def step_path(model: FairseqModel) -> FastPath:
    """Return the fast path that guards this model's graphs."""
    return _paths.setdefault(model.decoder, FastPath("the CUDA graph for continuing text"))


def _current_graphs(model: FairseqModel, positions: int) -> _ModelGraphs:
    """Return the model's graphs for its present weights, with at least so many positions."""
    by_dtype = _graphs.setdefault(model.decoder, {})
    dtype = working_dtype(first_weight(model))
    kept = by_dtype.get(dtype)
    if kept is None or kept.positions < positions or kept.weights.is_stale():
        by_dtype[dtype] = _ModelGraphs(model, positions, dtype)
    else:
        kept.kernels.refresh()
    return by_dtype[dtype]


class Replayed(NamedTuple):
    """What the captured steps have made of a batch."""

    generated: Generated
    """[batch, time]. A text may go on for some steps after its end."""
    features: Tensor
    """[batch, width], behind the last tokens."""
    is_finite: Tensor
    """A boolean scalar, false after an overflow."""

    def difference(self, model: FairseqModel, prompts: Tensor, sources: Tensor | None) -> float:
        """Return how far the last features are from those of the stock model, without a cache.

        They depend on every earlier step. The texts themselves cannot be compared: after a tie,
        rounding takes them apart for good.
        """
        text = torch.cat([prompts, self.generated.tokens[:, :-1]], dim=1)
        expected = model.features(text, model.encode(sources))[:, -1]
        return relative_difference(self.features, expected)


@writable_no_grad()
def decode_captured(
    model: FairseqModel,
    prompts: Tensor,
    rule: Rule,
    stops: Stops,
    uniforms: Tensor | None,
    sources: Tensor | None,
) -> Replayed:
    """Decode a batch by replaying the graph of its shape, which is captured at its first use.

    The arguments are those of `generate`. With a beam, the texts must have no end.
    """
    batch, prompt_length = prompts.shape
    kept = _current_graphs(model, prompt_length + stops.length - 1)

    # Few shapes need few graphs. Copies of the last row fill the batch up.
    rows = torch.arange(bucket_size(batch), device=prompts.device).clamp_(max=batch - 1)
    prompts = prompts[rows]
    if uniforms is not None:
        uniforms = uniforms[rows]
    if sources is not None:
        padding = bucket_size(sources.size(1), _ALIGNMENT) - sources.size(1)
        sources = F.pad(sources[rows], (0, padding), value=model.pad)
    memory = kept.model.encode(sources)

    source_shape = None if memory is None else memory.real.shape
    key = (rule, prompts.shape, stops.length, source_shape)
    build = partial(_Buffers, kept.model, rule, prompts, stops.length, memory, kept.graphs)
    with kept.graphs.using(key, build) as buffers:
        buffers.start(prompts, uniforms, memory)
        check_every = max(stops.length // _END_CHECKS, _LEAST_STEPS_BETWEEN_CHECKS)
        for steps_taken in range(1, stops.length + 1):
            (features,) = buffers.step()
            if stops.ends and steps_taken % check_every == 0:
                has_ended = among(buffers.generated.tokens, stops.ends).any(dim=1)
                if has_ended.all():
                    break
        best_rows = slice(0, batch * rule.beam, rule.beam)
        written = buffers.generated.at(best_rows, slice(-steps_taken, None))
        return Replayed(
            generated=written.map(torch.clone),
            features=features[best_rows].clone(),
            is_finite=buffers.peaks.isfinite().all(),
        )
