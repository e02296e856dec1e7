"""One pass and NPD on a GPU, as CUDA graphs: a copy in, one replay, and a copy out.

`whole.py` has what a graph computes. This is the host's side.
"""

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
from fairseq_ext.gpu.graphs import Graphs, Work, bucket_size, writable_no_grad
from fairseq_ext.gpu.guard import FastPath
from fairseq_ext.nat.engines.eager import first_weight, to_device, to_host
from fairseq_ext.nat.engines.stages import EncodedTensors, StudentStages, TeacherStages
from fairseq_ext.nat.engines.whole import Decoded, WholeSearch
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.runtime.batching import rounded_up, rows_within
from fairseq_ext.runtime.search.candidates import likeliest_sequences, uniform_draws
from fairseq_ext.runtime.search.decoding import Decoding, Plan
from fairseq_ext.runtime.search.engine import StudentEngine, TeacherEngine
from fairseq_ext.runtime.search.guidance import Guide
from fairseq_ext.runtime.search.hypothesis import (
    Hypothesis,
    check_overflow,
    distinct_hypotheses,
    read_hypotheses,
    text_mask,
)
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.tokenization.special_ids import EOS, PAD
from fairseq_ext.transformer.direct import DirectDecoder, DirectEncoder
from fairseq_ext.transformer.kernels import JoinedKernels
from fairseq_ext.transformer.weight_sharing import WeightState

_Result = TypeVar("_Result")

_ALIGNMENT = 8  # Attention would pad a mask of any other length in each layer.
_FIRST_GROWTH = 1.5
"""The output tokens that a source token has room for at the first try, besides its spare copies."""


class _Capture(NamedTuple):
    buffers: list[Tensor]
    """Where the graph reads its inputs."""
    replay: Work


class Captures:
    """The graphs of one student, with or without a teacher, and the copies of weights they read."""

    # `_prepare_models` makes these, at the first use and whenever a weight has changed.
    _graphs: Graphs[_Capture]
    _student_stages: StudentStages
    _teacher_stages: TeacherStages | None
    _guide: Guide | None

    def __init__(self, student: FertilityTransformer, teacher: Teacher | None) -> None:
        self.student = student
        self._teacher = teacher
        search_name = "one pass" if teacher is None else "NPD"
        self.path = FastPath(f"the CUDA graph for {search_name}")
        self.lock = threading.Lock()
        self._weights: WeightState | None = None

    def whole_search(self, plan: Plan) -> WholeSearch:
        """Return the search to capture. All starts afresh if a weight has moved or changed."""
        if self._weights is None or self._weights.is_stale():
            self._prepare_models()
        return WholeSearch(plan, self._student_stages, self._teacher_stages, self._guide)

    @writable_no_grad()
    def _prepare_models(self) -> None:
        self._weights = None  # So that the next call tries again if this one fails.
        weight = first_weight(self.student)
        self._graphs = Graphs(weight.device)
        self._student_stages = StudentStages(self.student, JoinedKernels(weight.dtype))
        self._guide = None
        host_guide = self._student_stages.guide
        if host_guide is not None:
            self._guide = host_guide.converted(partial(to_device, device=weight.device))

        models = [self.student]
        self._teacher_stages = None
        teacher = self._teacher
        if teacher is not None:
            if not (DirectEncoder.suits(teacher.encoder) and DirectDecoder.suits(teacher.decoder)):
                raise NotImplementedError("the teacher is not fairseq's plain Transformer")
            models.append(teacher.to(weight))
            self._teacher_stages = TeacherStages(teacher, JoinedKernels(weight.dtype))
        for model in models:
            model.eval()
        self._weights = WeightState(*models)

    @contextmanager
    def replay(
        self, key: Hashable, work: Callable[..., Sequence[Tensor]], *arrays: np.ndarray
    ) -> Iterator[Sequence[Tensor]]:
        """Yield the results of `work` on the arrays, which hold until the block ends.

        Each key and shape of the arrays has a graph, which is captured at its first use.
        """
        inputs = [torch.from_numpy(array) for array in arrays]

        def capture_graph() -> _Capture:
            device = first_weight(self.student).device
            buffers = [tensor.to(device) for tensor in inputs]
            return _Capture(buffers, self._graphs.capture(partial(work, *buffers)))

        shapes = tuple(array.shape for array in arrays)
        with self._graphs.using((key, shapes), capture_graph) as capture:
            for buffer, tensor in zip(capture.buffers, inputs, strict=True):
                if tensor.numel():
                    buffer.copy_(tensor, non_blocking=True)
            yield capture.replay()


class _MicroBatch(NamedTuple):
    """What one replay has decoded, on the host."""

    sentences: np.ndarray
    """[sentences], their rows in the batch."""
    copies: np.ndarray
    """[sentences, candidates, source]"""
    outputs: np.ndarray
    """[sentences, candidates, width]"""
    scores: np.ndarray
    """[sentences, candidates, width or 0], as in `Decoded`."""

    def select(self, is_kept: np.ndarray) -> "_MicroBatch":
        return _MicroBatch(
            sentences=self.sentences[is_kept],
            copies=self.copies[is_kept],
            outputs=self.outputs[is_kept],
            scores=self.scores[is_kept],
        )


class CapturedSearch(Search):
    """A search whose drafts come from CUDA graphs.

    `Search` on the given engines is its reference implementation. Those engines also verify, since
    such passes vary in shape.
    """

    def __init__(
        self,
        decoding: Decoding,
        student: StudentEngine,
        teacher: TeacherEngine | None,
        captures: Captures,
    ) -> None:
        super().__init__(decoding, student, teacher)
        self._captures = captures
        self._weight = first_weight(captures.student)
        self.path = captures.path

    def _best_drafts(self, tokens: np.ndarray) -> list[Hypothesis]:
        return self._run_guarded(tokens, self._replay_best_drafts, super()._best_drafts)

    def _all_drafts(self, tokens: np.ndarray) -> list[list[Hypothesis]]:
        return self._run_guarded(tokens, self._replay_all_drafts, super()._all_drafts)

    def _run_guarded(
        self,
        tokens: np.ndarray,
        fast: Callable[[np.ndarray], _Result],
        reference: Callable[[np.ndarray], _Result],
    ) -> _Result:
        """Call `fast` on the tokens if the graphs have passed their check, and else `reference`."""
        with self._captures.lock, torch.autocast("cuda", enabled=False):
            return self.path.run(
                self._weight.device,
                self._weight.dtype,
                self.plan,
                partial(self._measure_difference, tokens),
                partial(fast, tokens),
                partial(reference, tokens),
            )

    def _replay_best_drafts(self, tokens: np.ndarray) -> list[Hypothesis]:
        """Return each sentence's best draft, without making the other hypotheses."""
        drafts: dict[int, Hypothesis] = {}
        for decoded in self._decode_sentences(tokens, scored=False):
            rows = np.arange(len(decoded.sentences))
            best = 0 if self._ranker is None else self._choose_candidates(decoded)
            hypotheses = self._read_hypotheses(
                decoded.copies[rows, best],
                decoded.outputs[rows, best],
                decoded.scores[rows, best],
                scored=False,
            )
            drafts.update(zip(decoded.sentences.tolist(), hypotheses, strict=True))
        return [drafts[sentence] for sentence in range(len(tokens))]

    def _choose_candidates(self, decoded: _MicroBatch) -> np.ndarray:
        """Return the [sentences] candidates with the best `score` from the teacher."""
        lengths = text_mask(decoded.outputs, self.plan.merges).sum(axis=2)
        is_scored = np.arange(decoded.scores.shape[2]) < lengths[..., None]
        sums = decoded.scores.sum(axis=2, where=is_scored)
        return (sums / lengths**self._decoding.lenpen).argmax(axis=1)

    def _replay_all_drafts(self, tokens: np.ndarray) -> list[list[Hypothesis]]:
        count = self.plan.candidates
        drafts: dict[int, list[Hypothesis]] = {}
        for decoded in self._decode_sentences(tokens, scored=True):
            rows = len(decoded.sentences) * count
            hypotheses = self._read_hypotheses(
                decoded.copies.reshape(rows, -1),
                decoded.outputs.reshape(rows, -1),
                decoded.scores.reshape(rows, -1),
                scored=True,
            )
            for i, sentence in enumerate(decoded.sentences.tolist()):
                own = hypotheses[i * count : (i + 1) * count]
                if count > 1:
                    own = self._best_first(distinct_hypotheses(own))
                drafts[sentence] = own
        return [drafts[sentence] for sentence in range(len(tokens))]

    def _read_hypotheses(
        self, copies: np.ndarray, outputs: np.ndarray, scores: np.ndarray, scored: bool
    ) -> list[Hypothesis]:
        """Make each row's hypothesis, with the teacher's scores or, if `scored`, the student's."""
        plan = self.plan
        if self._ranker is None:
            own_scores = scores if scored else None
            return read_hypotheses(copies, outputs, own_scores, plan.merges, plan.limit)
        # The teacher has scored the merged outputs, so its scores are already those of the text.
        hypotheses = read_hypotheses(copies, outputs, None, plan.merges, plan.limit)
        return [
            hypothesis._replace(scores=row[: len(hypothesis.tokens)])
            for hypothesis, row in zip(hypotheses, scores, strict=True)
        ]

    def _decode_sentences(self, tokens: np.ndarray, scored: bool) -> Iterator[_MicroBatch]:
        """Yield all sentences, some at a time and in any order.

        A sentence that has outgrown its width is decoded again, in a wider graph.
        """
        plan = self.plan
        whole = self._captures.whole_search(plan)
        tokens = self._pad_to_bucket(tokens)
        width = self._first_width(tokens)
        waiting = np.arange(len(tokens))
        while len(waiting):
            step = rows_within(plan.budget, plan.candidates * width)
            outgrown = []
            longest = 0
            for start in range(0, len(waiting), step):
                sentences = waiting[start : start + step]
                batch = _fill_up(tokens[sentences], min(bucket_size(len(sentences)), step))
                with self._replay_search(whole, batch, width, scored) as found:
                    decoded = _fetch_micro_batch(found, sentences, plan.candidates)
                needed_widths = decoded.copies.sum(axis=2).max(axis=1)
                fits = needed_widths <= width
                outgrown.append(sentences[~fits])
                longest = max(longest, int(needed_widths.max()))
                if fits.any():
                    finished = decoded.select(fits)
                    self._check_overflow(finished)
                    yield finished
            waiting = np.concatenate(outgrown)
            width = min(bucket_size(longest, _ALIGNMENT), plan.limit)

    def _check_overflow(self, decoded: _MicroBatch) -> None:
        check_overflow(decoded.copies, decoded.outputs)
        if self._ranker is not None and np.isnan(decoded.scores).any():
            raise overflow("the teacher")

    def _pad_to_bucket(self, tokens: np.ndarray) -> np.ndarray:
        """Pad [sentences, source] tokens to one of few lengths, so that few graphs serve all."""
        batch, length = tokens.shape
        bucket_length = min(bucket_size(length, _ALIGNMENT), self.source_limit)
        wider = np.full((batch, max(bucket_length, length)), PAD, np.int64)
        wider[:, :length] = tokens
        return wider

    def _first_width(self, tokens: np.ndarray) -> int:
        """Return the outputs' width at the first try."""
        room = math.ceil(tokens.shape[1] * (_FIRST_GROWTH + self.plan.spare))
        return min(rounded_up(room, _ALIGNMENT), self.plan.limit)

    @contextmanager
    def _replay_search(
        self, whole: WholeSearch, tokens: np.ndarray, width: int, scored: bool
    ) -> Iterator[Decoded]:
        """Yield the graph's result for these tokens, which holds until the block ends."""
        plan = self.plan
        if plan.k_best:
            with self._captures.replay((plan, "encode"), whole.encode_source, tokens) as results:
                probabilities = to_host(EncodedTensors(*results).probabilities)
            proposals = likeliest_sequences(probabilities, plan.candidates)
        else:
            proposals = uniform_draws(tokens, plan.candidates - 1, int(self._decoding.seed))
        student_scores = scored and self._ranker is None
        work = partial(whole.translate_batch, width=width, scored=student_scores)
        key = (plan, width, student_scores)
        with self._captures.replay(key, work, tokens, proposals) as results:
            yield Decoded(*results)

    def _measure_difference(self, tokens: np.ndarray) -> float:
        """Return how far the graph is from its reference implementation, on the longest source."""
        whole = self._captures.whole_search(self.plan)
        longest = (tokens != PAD).sum(axis=1).argmax()
        source = self._pad_to_bucket(tokens[longest : longest + 1])
        with self._replay_search(whole, source, self._first_width(source), scored=True) as found:
            return whole.measure_difference(to_device(source, self._weight.device), found)


def _fill_up(tokens: np.ndarray, rows: int) -> np.ndarray:
    """Add empty sentences to [sentences, source] tokens, until there are so many rows."""
    filled = np.full((rows, tokens.shape[1]), PAD, np.int64)
    filled[:, 0] = EOS
    filled[: len(tokens)] = tokens
    return filled


def _fetch_micro_batch(found: Decoded, sentences: np.ndarray, candidates: int) -> _MicroBatch:
    """Copy a replay's result to the host, and drop the empty sentences that filled it up."""
    # Each transfer makes the host wait. So these two travel together, and empty scores stay.
    integers = to_host(torch.cat([found.copies, found.outputs], dim=1))
    scores = to_host(found.scores) if found.scores.numel() else integers[:, :0]

    def by_sentence(rows: np.ndarray) -> np.ndarray:
        real_rows = rows[: len(sentences) * candidates]
        return real_rows.reshape(len(sentences), candidates, rows.shape[1])

    source_length = found.copies.size(1)
    return _MicroBatch(
        sentences=sentences,
        copies=by_sentence(integers[:, :source_length]),
        outputs=by_sentence(integers[:, source_length:]),
        scores=by_sentence(scores),
    )
