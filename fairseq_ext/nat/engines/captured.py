"""One pass and NPD on a GPU, as CUDA graphs: a copy in, one replay, and a copy out."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.errors import overflow
from fairseq_ext.gpu.graphs import Graphs, Work, bucket, lasting
from fairseq_ext.gpu.guard import FastPath
from fairseq_ext.nat.engines.stages import StudentStages, TeacherStages
from fairseq_ext.nat.engines.whole import Decoded, WholeSearch
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.runtime.batching import Row, padded
from fairseq_ext.runtime.search.candidates import likeliest_sequences, uniform_draws
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.search.engine import Engine
from fairseq_ext.runtime.search.hypothesis import Hypothesis, distinct
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.tokenization.special_ids import EOS, PAD
from fairseq_ext.transformer.direct import DirectDecoder, DirectEncoder
from fairseq_ext.transformer.frozen import JoinedKernels
from fairseq_ext.transformer.weight_sharing import WeightState

_Result = TypeVar("_Result")

_ALIGNMENT = 8  # Attention would pad a mask of any other length in each layer.
GROWTH = 1.5
"""The output tokens that a source token has room for at the first try, besides its spare copies."""


class Captures:
    """The graphs of one student, with or without a teacher, and the copies of weights they read."""

    def __init__(self, student: FertilityTransformer, teacher: Teacher | None) -> None:
        self.student = student
        self.teacher = teacher
        self.path = FastPath(f"the CUDA graph for {'NPD' if teacher else 'one pass'}")
        self.lock = threading.Lock()
        self._weights: WeightState | None = None

    @lasting()
    def renew(self) -> None:
        """Start afresh if a weight has moved or changed."""
        if self._weights is not None and not self._weights.is_stale():
            return
        self._weights, weight = None, next(self.student.parameters())
        self.graphs: Graphs[tuple[list[Tensor], Work]] = Graphs(weight.device)
        self.stages = StudentStages(self.student, JoinedKernels(weight.dtype))
        guide = self.stages.guide
        self.guide = guide and guide.converted(lambda x: torch.from_numpy(x).to(weight.device))
        self.ranker, models = None, [self.student]
        if (teacher := self.teacher) is not None:
            if not (DirectEncoder.suits(teacher.encoder) and DirectDecoder.suits(teacher.decoder)):
                raise NotImplementedError("the teacher is not fairseq's plain Transformer")
            models.append(teacher.to(weight))
            self.ranker = TeacherStages(teacher, JoinedKernels(weight.dtype))
        for model in models:
            model.eval()
        self._weights = WeightState(*models)

    @contextmanager
    def replay(
        self, key: Hashable, work: Callable[..., Sequence[Tensor]], *arrays: np.ndarray
    ) -> Iterator[Sequence[Tensor]]:
        """The results of `work` on the arrays, which hold until the block ends."""
        inputs = [torch.from_numpy(array) for array in arrays]

        def build() -> tuple[list[Tensor], Work]:
            buffers = [tensor.to(next(self.student.parameters()).device) for tensor in inputs]
            return buffers, self.graphs.capture(partial(work, *buffers))

        with self.graphs.using((key, *(array.shape for array in arrays)), build) as (buffers, run):
            for buffer, tensor in zip(buffers, inputs, strict=True):
                if tensor.numel():
                    buffer.copy_(tensor, non_blocking=True)
            yield run()


class _MicroBatch(NamedTuple):
    """`Decoded` on the host. The arrays are [sentences, candidates, ...]."""

    sentences: np.ndarray
    copies: np.ndarray
    outputs: np.ndarray
    scores: np.ndarray


class CapturedSearch(Search):
    """The given engines are its plain twin. They also verify, since those passes vary in shape."""

    def __init__(
        self, decoding: Decoding, student: Engine, teacher: Engine | None, captures: Captures
    ) -> None:
        super().__init__(decoding, student, teacher)
        self._captures = captures
        self._weight = next(captures.student.parameters())
        self.path = captures.path
        self._plain = Search(decoding, student, teacher)

    def _best_drafts(self, sources: Sequence[Row]) -> list[Hypothesis]:
        return self._guarded(sources, self._best, self._plain._best_drafts)

    def _drafts(self, sources: Sequence[Row], scored: bool = True) -> list[list[Hypothesis]]:
        fast, plain = (partial(f, scored=scored) for f in (self._all, self._plain._drafts))
        return self._guarded(sources, fast, plain)

    def _guarded(
        self, sources: Sequence[Row], fast: Callable[..., _Result], plain: Callable[..., _Result]
    ) -> _Result:
        check = partial(self._difference, sources)
        calls = partial(fast, sources), partial(plain, sources)
        with self._captures.lock, torch.autocast("cuda", enabled=False):
            return self.path.run(self._weight.device, self._weight.dtype, self.plan, check, *calls)

    def _best(self, sources: Sequence[Row]) -> list[Hypothesis]:
        """The best of `_all`, without making the other hypotheses."""
        found = []
        for sentences, copies, outputs, scores in self._decode_all(padded(sources), scored=False):
            choice = 0
            if self._teacher:
                lengths = self.kept(outputs).sum(axis=2)
                sums = scores.sum(axis=2, where=np.arange(scores.shape[2]) < lengths[..., None])
                choice = (sums / lengths**self._decoding.lenpen).argmax(axis=1)
            best = np.arange(len(sentences)), choice
            found += self._read(sentences, copies[best], outputs[best], scores[best], scored=False)
        return sorted(found, key=lambda one: one.sentence)

    def _all(self, sources: Sequence[Row], scored: bool) -> list[list[Hypothesis]]:
        found = []
        for sentences, *arrays in self._decode_all(padded(sources), scored):
            copies, outputs, scores = (a.reshape(a.shape[0] * a.shape[1], -1) for a in arrays)
            rows = sentences.repeat(self.plan.candidates)
            found += self._read(rows, copies, outputs, scores, scored)
        return self.best_first(distinct(found), len(sources))

    def _read(
        self,
        sentences: np.ndarray,
        copies: np.ndarray,
        outputs: np.ndarray,
        scores: np.ndarray,
        scored: bool,
    ) -> list[Hypothesis]:
        """As `read`, but the teacher's scores are those of the merged outputs."""
        if not self._teacher:
            return self.read(sentences, copies, outputs, scores if scored else None)
        pairs = zip(self.read(sentences, copies, outputs, None), scores, strict=True)
        return [one._replace(scores=row[: len(one.tokens)]) for one, row in pairs]

    def _decode_all(self, tokens: np.ndarray, scored: bool) -> Iterator[_MicroBatch]:
        """A sentence that has outgrown its width is decoded again, in a wider graph."""
        whole = self._whole()
        plan = self.plan
        tokens, width = self._bucketed(tokens)
        waiting = np.arange(len(tokens))
        while len(waiting):
            most = max(plan.budget // (plan.candidates * width), 1)
            again = []
            longest = 0
            for start in range(0, len(waiting), most):
                sentences = waiting[start : start + most]
                empty = min(bucket(len(sentences)), most) - len(sentences)
                given = padded([*tokens[sentences], *[[EOS]] * empty])
                with self._run(whole, given, width, scored) as found:
                    arrays = _to_host(found, len(sentences), plan.candidates)
                needs = arrays[0].sum(axis=2).max(axis=1)
                fits = needs <= width
                again.append(sentences[~fits])
                longest = max(longest, int(needs.max()))
                if fits.any():
                    micro_batch = _MicroBatch(sentences[fits], *(array[fits] for array in arrays))
                    self.check(micro_batch.copies, micro_batch.outputs)
                    if self._teacher and np.isnan(micro_batch.scores).any():
                        raise overflow("the teacher")
                    yield micro_batch
            waiting = np.concatenate(again)
            width = min(bucket(longest, _ALIGNMENT), plan.limit)

    def _whole(self) -> WholeSearch:
        (captures := self._captures).renew()
        return WholeSearch(self.plan, captures.stages, captures.ranker, captures.guide)

    def _bucketed(self, tokens: np.ndarray) -> tuple[np.ndarray, int]:
        """The tokens, padded to their bucket, and the width of the first try."""
        batch, length = tokens.shape
        size = max(min(bucket(length, _ALIGNMENT), self.source_limit), length)
        wider = np.full((batch, size), PAD, np.int64)
        wider[:, :length] = tokens
        width = math.ceil(size * (GROWTH + self.plan.spare) / _ALIGNMENT) * _ALIGNMENT
        return wider, min(width, self.plan.limit)

    @contextmanager
    def _run(
        self, whole: WholeSearch, tokens: np.ndarray, width: int, scored: bool
    ) -> Iterator[Decoded]:
        plan = self.plan
        replay = self._captures.replay
        if plan.k_best:
            with replay((plan, "encode"), whole.encode, tokens) as (_, _, probabilities, _):
                proposals = likeliest_sequences(probabilities.cpu().numpy(), plan.candidates)
        else:
            proposals = uniform_draws(tokens, plan.candidates - 1, int(self._decoding.seed))
        scored = scored and not self._teacher
        work = partial(whole.run, width=width, scored=scored)
        with replay((plan, width, scored), work, tokens, proposals) as found:
            yield Decoded(*found)

    def _difference(self, sources: Sequence[Row]) -> float:
        whole, (tokens, width) = self._whole(), self._bucketed(padded([max(sources, key=len)]))
        with self._run(whole, tokens, width, scored=True) as found:
            return whole.difference(torch.from_numpy(tokens).to(self._weight.device), found)


def _to_host(found: Decoded, sentences: int, candidates: int) -> list[np.ndarray]:
    """The arrays of a `_MicroBatch`, for the first sentences. Each transfer makes the host wait."""
    numbers = torch.cat(found[:2], dim=1).cpu().numpy()
    source = found.copies.size(1)
    scores = found.scores.cpu().numpy() if found.scores.numel() else numbers[:, :0]
    return [
        array[: sentences * candidates].reshape(sentences, candidates, array.shape[1])
        for array in (numbers[:, :source], numbers[:, source:], scores)
    ]
