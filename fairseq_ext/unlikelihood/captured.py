"""Continuing text on a GPU: one step of fixed shape, captured as a CUDA graph and replayed."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from fairseq.models.transformer import TransformerDecoderBase
from torch import Tensor

from fairseq_ext.gpu.graphs import Graphs, bucket, lasting
from fairseq_ext.gpu.guard import FastPath, difference
from fairseq_ext.transformer.direct import DirectDecoder, Memory
from fairseq_ext.transformer.weight_sharing import WeightState
from fairseq_ext.unlikelihood.output_layer import logits
from fairseq_ext.unlikelihood.search import TEXT, Progress, Rule, first_record, has_ended

_ALIGNMENT = 16  # Attention would pad a mask of any other length at each step.
_END_CHECKS = 8  # Each look at whether all translations have ended makes the host wait.


class _Walk:
    """The buffers of one shape, and the step that is captured on them."""

    def __init__(
        self,
        decoder: DirectDecoder,
        rule: Rule,
        prefixes: Tensor,
        length: int,
        sources: Sequence[Tensor],
        graphs: Graphs,
    ) -> None:
        batch, start = prefixes.shape
        rows, capacity = batch * rule.beam, start + length - 1
        self._decoder, self._rule, self._length = decoder, rule, length
        self.record = prefixes.new_empty(rows, rule.lines, start + length)
        self._totals = torch.empty(batch, rule.beam, device=prefixes.device)
        self._uniforms = self._totals.new_zeros(batch, capacity)
        self._time = prefixes.new_empty(1)
        self._cache = decoder.new_cache(rows, capacity + -capacity % _ALIGNMENT)
        self._sources = [torch.empty_like(part) for part in sources]
        self.start(prefixes, None, sources)
        state = self.record, self._totals, self._time, self._cache, *self._sources
        self.step = graphs.capture(self._step, state)

    def start(self, prefixes: Tensor, uniforms: Tensor | None, sources: Sequence[Tensor]) -> None:
        """Read all of each prefix but its last token, with which the first step begins."""
        beam, pad, last = self._rule.beam, self._decoder.padding_idx, prefixes.size(1) - 1
        record = F.pad(first_record(prefixes, self._rule, pad), (self._length, 0), value=pad)
        self.record.unflatten(0, (-1, beam)).copy_(record[:, None])
        self._totals.fill_(-torch.inf)[:, 0].zero_()  # A beam starts with one hypothesis.
        self._time.fill_(last)
        if uniforms is not None:
            self._uniforms[:, last:].copy_(uniforms)
        for buffer, part in zip(self._sources, sources, strict=True):
            buffer.copy_(part)
        # An overflow from an earlier text would get past the mask.
        cache = self._cache.zero_().unflatten(2, (-1, beam))
        if last:
            places = torch.arange(last, device=prefixes.device)
            self._decoder.features(prefixes[:, :last], places, self._sources, cache[:, :, :, 0])
            if beam > 1:
                cache[:, :, :, 1:].copy_(cache[:, :, :, :1])

    def _step(self) -> list[Tensor]:
        """Shift the record by one choice, and give the features [rows, width] behind it."""
        decoder, record, time = self._decoder, self.record, self._time
        features = decoder.features(record[:, TEXT, -1:], time, self._sources, self._cache)[:, 0]
        uniforms = self._uniforms.index_select(1, time) if self._rule.samples else self._uniforms
        progress = Progress(record, uniforms[:, 0], self._totals)
        scores = logits(decoder.module, features).float()
        choice = self._rule.choose(scores, progress, decoder.padding_idx)
        record.copy_(choice.extend(record[..., 1:]))
        if choice.parents is not None:
            self._totals.copy_(choice.totals)
            self._cache.copy_(self._cache.index_select(2, choice.parents))
            features = features.index_select(0, choice.parents)
        time.add_(1)
        return [features]


class _Captured:
    """What is kept for one decoder, in one precision, until its weights move."""

    def __init__(self, decoder: TransformerDecoderBase, length: int, dtype: torch.dtype) -> None:
        self.weights, self.length = WeightState(decoder, in_place=True), length
        self.decoder = DirectDecoder(decoder, length, dtype)
        self.graphs: Graphs[_Walk] = Graphs(next(decoder.parameters()).device)


_kept: WeakKeyDictionary[TransformerDecoderBase, dict[torch.dtype, _Captured]] = WeakKeyDictionary()
_paths: WeakKeyDictionary[TransformerDecoderBase, FastPath] = WeakKeyDictionary()


def step_path(decoder: TransformerDecoderBase) -> FastPath:
    return _paths.setdefault(decoder, FastPath("the CUDA graph for continuing text"))


def _captured(decoder: TransformerDecoderBase, length: int, dtype: torch.dtype) -> _Captured:
    kept = _kept.setdefault(decoder, {})
    if dtype not in kept or kept[dtype].length < length or kept[dtype].weights.is_stale():
        kept[dtype] = _Captured(decoder, length, dtype)
    else:
        kept[dtype].decoder.refresh()
    return kept[dtype]


@lasting()
def captured_walk(
    decoder: TransformerDecoderBase,
    dtype: torch.dtype,
    prefixes: Tensor,
    length: int,
    rule: Rule,
    uniforms: Tensor | None,
    memory: Memory | None,
) -> tuple[Tensor, Tensor]:
    """The record as `continuation.plain_walk` gives it, and its last features [batch, width].

    Translations may go on for some steps after the last has ended.
    """
    batch, start = prefixes.shape
    kept = _captured(decoder, start + length - 1, dtype)
    rows = torch.arange(bucket(batch), device=prefixes.device).clamp_(max=batch - 1)
    prefixes, uniforms = prefixes[rows], None if uniforms is None else uniforms[rows]
    sources = [] if memory is None else kept.decoder.read(_widened(memory, rows))
    key = rule, prefixes.shape, length, tuple(part.shape for part in sources)
    build = partial(_Walk, kept.decoder, rule, prefixes, length, sources, kept.graphs)
    with kept.graphs.using(key, build) as walk:
        walk.start(prefixes, uniforms, sources)
        stretch = max(length // _END_CHECKS, 8)
        for done in range(1, length + 1):
            (features,) = walk.step()
            looks = memory is not None and done % stretch == 0
            if looks and has_ended(walk.record[:, TEXT, -done:], decoder.dictionary.eos()):
                break
        best = slice(0, batch * rule.beam, rule.beam)
        return walk.record[best, :, -(start + done) :].clone(), features[best].clone()


def _widened(memory: Memory, rows: Tensor) -> Memory:
    """These rows of the memory, padded to a bucket's length."""
    states, padding = memory["encoder_out"][0], memory["encoder_padding_mask"][0]
    more = bucket(len(states), _ALIGNMENT) - len(states)
    return {
        "encoder_out": [F.pad(states[:, rows], (0, 0, 0, 0, 0, more))],
        "encoder_padding_mask": [F.pad(padding[rows], (0, more), value=True)],
    }


def walk_difference(
    decoder: TransformerDecoderBase, record: Tensor, features: Tensor, memory: Memory | None
) -> float:
    """From the stock decoder, without a cache. The last features depend on every earlier step.

    The texts themselves cannot be compared: after a tie, rounding takes them apart for good.
    """
    return difference(features, decoder.extract_features(record[:, TEXT, :-1], memory)[0][:, -1])
