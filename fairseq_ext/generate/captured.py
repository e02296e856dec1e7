"""Generating on a GPU: one step of fixed shape, captured as a CUDA graph and replayed."""

from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import Generated, Progress, Rule
from fairseq_ext.gpu.graphs import Graphs, bucket, lasting
from fairseq_ext.gpu.guard import FastPath, difference
from fairseq_ext.models.fairseq import DirectModel, FairseqModel
from fairseq_ext.ops.chunks import working_dtype
from fairseq_ext.ops.selection import among
from fairseq_ext.transformer.attention import KVCache
from fairseq_ext.transformer.direct import Memory
from fairseq_ext.transformer.frozen import JoinedKernels
from fairseq_ext.transformer.weight_sharing import WeightState

_ALIGNMENT = 16  # Attention would pad a mask of any other length at each step.
_END_CHECKS = 8  # Each look at whether all texts have ended makes the host wait.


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
        batch, start = prompts.shape
        rows = batch * rule.beam
        capacity = start + length - 1
        self._model = model
        self._rule = rule
        self._length = length
        self._text = prompts.new_empty(rows, start + length)
        self.own = Generated.blank(self._text[:, start:], rule)
        self._totals = torch.empty(batch, rule.beam, device=prompts.device)
        self.peaks = self._totals.new_empty(rows)  # Sums of best scores, which show an overflow.
        self._uniforms = self._totals.new_zeros(batch, capacity)
        self._time = prompts.new_empty(1)
        self._past = model.new_cache(rows, capacity + -capacity % _ALIGNMENT)
        self._memory = memory and Memory(*map(torch.empty_like, memory))
        self.start(prompts, None, memory)
        state = self._text, *self.own.parts(), self._totals, self.peaks, self._time, self._past
        self.step = graphs.capture(self._step, (*state, *(self._memory or ())))

    def start(self, prompts: Tensor, uniforms: Tensor | None, memory: Memory | None) -> None:
        """Read all of each prompt but its last token, with which the first step begins."""
        beam = self._rule.beam
        pad = self._model.pad
        last = prompts.size(1) - 1
        text = F.pad(prompts, (self._length, 0), value=pad)
        self._text.unflatten(0, (-1, beam)).copy_(text[:, None])
        self.own.map(lambda part: part.fill_(pad))
        self._totals.fill_(-torch.inf)[:, 0].zero_()  # A beam starts with one hypothesis.
        self.peaks.zero_()
        self._time.fill_(last)
        if uniforms is not None:
            self._uniforms[:, last:].copy_(uniforms)
        for buffer, part in zip(self._memory or (), memory or (), strict=True):
            buffer.copy_(part)
        # An overflow from an earlier text would get past the mask.
        past = self._past.zero_().unflatten(1, (-1, beam))
        if last:
            places = torch.arange(last, device=prompts.device)[None]
            cache = KVCache(places, past[:, :, 0].unbind(), in_place=True)
            self._model.features(prompts[:, :last], self._memory, cache)
            if beam > 1:
                past[:, :, 1:].copy_(past[:, :, :1])

    def _step(self) -> list[Tensor]:
        """Add one token to each row, and give the features [rows, width] behind it."""
        model = self._model
        text = self._text
        time = self._time
        cache = KVCache(time[None], self._past.unbind(), in_place=True)
        features = model.features(text[:, -1:], self._memory, cache)[:, 0]
        scores = model.logits(features).float()
        self.peaks.add_(scores.amax(dim=1))
        uniforms = self._uniforms.index_select(1, time) if self._rule.samples else self._uniforms
        progress = Progress(text, self.own.tokens, uniforms[:, 0], self._totals)
        chosen, totals, parents = self._rule.choose(scores, progress, model.pad)
        for old, new in ((self.own, chosen), (Generated(text), Generated(chosen.tokens))):
            old.map(Tensor.copy_, old.at(..., slice(1, None)).extend(new, parents))
        if parents is not None:
            self._totals.copy_(totals)
            self._past.copy_(self._past.index_select(1, parents))
            features = features.index_select(0, parents)
        time.add_(1)
        return [features]


class _Captured:
    """What is kept for one model, in one precision, until its weights move."""

    def __init__(self, model: FairseqModel, positions: int, dtype: torch.dtype) -> None:
        self.weights = WeightState(model.module, in_place=True)
        self.positions = positions
        self.kernels = JoinedKernels(dtype)
        self.model = DirectModel(model.module, self.kernels, positions)
        self.graphs: Graphs[_Buffers] = Graphs(next(model.module.parameters()).device)


_kept: WeakKeyDictionary[nn.Module, dict[torch.dtype, _Captured]] = WeakKeyDictionary()
_paths: WeakKeyDictionary[nn.Module, FastPath] = WeakKeyDictionary()


def step_path(model: FairseqModel) -> FastPath:
    return _paths.setdefault(model.decoder, FastPath("the CUDA graph for continuing text"))


def _captured(model: FairseqModel, positions: int) -> _Captured:
    kept = _kept.setdefault(model.decoder, {})
    dtype = working_dtype(next(model.module.parameters()))
    if dtype not in kept or kept[dtype].positions < positions or kept[dtype].weights.is_stale():
        kept[dtype] = _Captured(model, positions, dtype)
    else:
        kept[dtype].kernels.refresh()
    return kept[dtype]


class Replayed(NamedTuple):
    generated: Generated
    """[batch, time]. A text may go on for some steps after its end."""
    features: Tensor
    """[batch, width], behind the last tokens"""
    is_finite: Tensor

    def difference(self, model: FairseqModel, prompts: Tensor, sources: Tensor | None) -> float:
        """From the stock model, without a cache. The last features depend on every earlier step.

        The texts themselves cannot be compared: after a tie, rounding takes them apart for good.
        """
        text = torch.cat([prompts, self.generated.tokens[:, :-1]], dim=1)
        return difference(self.features, model.features(text, model.encode(sources))[:, -1])


@lasting()
def replay(
    model: FairseqModel,
    prompts: Tensor,
    rule: Rule,
    stops: Stops,
    uniforms: Tensor | None,
    sources: Tensor | None,
) -> Replayed:
    """With a beam, the texts must have no end. The arguments are those of `generate`."""
    (batch, start), length = prompts.shape, stops.length
    kept = _captured(model, start + length - 1)
    rows = torch.arange(bucket(batch), device=prompts.device).clamp_(max=batch - 1)
    prompts = prompts[rows]
    uniforms = None if uniforms is None else uniforms[rows]
    if sources is not None:
        more = bucket(sources.size(1), _ALIGNMENT) - sources.size(1)
        sources = F.pad(sources[rows], (0, more), value=model.pad)
    memory = kept.model.encode(sources)
    key = rule, prompts.shape, length, memory and memory.real.shape
    build = partial(_Buffers, kept.model, rule, prompts, length, memory, kept.graphs)
    with kept.graphs.using(key, build) as buffers:
        buffers.start(prompts, uniforms, memory)
        stretch = max(length // _END_CHECKS, 8)
        for done in range(1, length + 1):
            (features,) = buffers.step()
            looks = stops.ends and done % stretch == 0
            if looks and among(buffers.own.tokens, stops.ends).any(dim=1).all():
                break
        best = slice(0, batch * rule.beam, rule.beam)
        generated = buffers.own.at(best, slice(-done, None)).map(torch.clone)
        return Replayed(generated, features[best].clone(), buffers.peaks.isfinite().all())
