"""A student's search, on any engine: one pass, guided or not, noisy parallel decoding, verifying.

`Search` reads from top to bottom. A batch is encoded, its copies are decoded into drafts, and the
teacher may then verify those. Noisy parallel decoding (NPD) decodes several sets of copies for a
sentence, and lets the teacher choose the draft.
"""

import math
from collections.abc import Callable, Iterable, Sequence, Sized
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from fairseq_ext.errors import overflow
from fairseq_ext.runtime.batching import (
    Batch,
    Output,
    Progress,
    Row,
    System,
    by_length,
    in_batches,
    no_progress,
    padded,
    rounded_up,
    rows_within,
)
from fairseq_ext.runtime.search.candidates import propose_copies
from fairseq_ext.runtime.search.decoding import Decoding, check_teacher, plan_search
from fairseq_ext.runtime.search.engine import (
    DecoderInput,
    EncodedSource,
    Sharing,
    StudentEngine,
    TeacherEngine,
)
from fairseq_ext.runtime.search.guidance import Candidates, Chosen, Guide
from fairseq_ext.runtime.search.hypothesis import (
    Hypothesis,
    check_overflow,
    distinct_hypotheses,
    first_occurrences,
    read_hypotheses,
)
from fairseq_ext.runtime.search.verification import Verifier
from fairseq_ext.tokenization.special_ids import PAD

_Result = TypeVar("_Result")

_CPU_MICRO_BATCH = 768
"""The output tokens that a CPU takes at once. Few enough for their logits to stay in its cache, and
for the rows to be of like length."""


class Search(System):
    """Translates rows of tokens with a student, and with its teacher if the options need one."""

    def __init__(
        self, decoding: Decoding, student: StudentEngine, teacher: TeacherEngine | None = None
    ) -> None:
        check_teacher(decoding, teacher)
        self._decoding = decoding
        self.student = student
        self._ranker = teacher if decoding.npd_samples else None
        self._verifier = None
        if teacher is not None and decoding.slack is not None:
            self._verifier = Verifier(teacher, decoding.slack, float(decoding.unkpen))

        models = [student.traits]
        if teacher is not None and decoding.needs_teacher:
            models.append(teacher.traits)
        self.source_limit = min(traits.source_limit for traits in models)
        target_limit = min(traits.target_limit for traits in models)
        self.plan = plan_search(decoding, student.traits, target_limit)

    @property
    def is_ranked(self) -> bool:
        """Whether a teacher chooses or verifies the outputs, and scores them."""
        return self._ranker is not None or self._verifier is not None

    @property
    def budget(self) -> int:
        """The most output tokens of one call to an engine."""
        if self.student.on_cpu:
            return min(self.plan.budget, _CPU_MICRO_BATCH)
        return self.plan.budget

    def translate(self, sources: Sequence[Row]) -> list[Output]:
        return [hypothesis.output() for hypothesis in self.best(sources)]

    def translate_in_batches(
        self, sources: Sequence[Row], max_tokens: int, workers: int, progress: Progress
    ) -> list[Output]:
        hypotheses = self.best(sources, max_tokens, workers, progress)
        return [hypothesis.output() for hypothesis in hypotheses]

    # The path of a sentence.

    def best(
        self,
        sources: Sequence[Row],
        max_tokens: int | None = None,
        workers: int = 1,
        progress: Progress = no_progress,
    ) -> list[Hypothesis]:
        """Return each source's best hypothesis. Its scores are 0 unless the search `is_ranked`.

        A batch has up to `max_tokens` tokens; without that, as many as the engine lets share one.
        """
        return self._in_batches(self._translate_batch, sources, max_tokens, workers, progress)

    def _translate_batch(self, sources: list[Row]) -> list[Hypothesis]:
        tokens = self._pad_sources(sources)
        drafts = self._best_drafts(tokens)
        if self._verifier is None:
            return drafts
        return self._verifier.verify_drafts(tokens, drafts, self.budget)

    def _best_drafts(self, tokens: np.ndarray) -> list[Hypothesis]:
        """Return the best draft of each of [sentences, source] tokens. A GPU has its own way."""
        encoded = self._encode_source(tokens)
        if self._ranker is not None:
            return [ranked[0] for ranked in self._decode_noisy(encoded, self._ranker)]
        return self._decode_copies(encoded, np.arange(len(tokens)), encoded.copies)

    def _encode_source(self, tokens: np.ndarray) -> EncodedSource:
        plan = self.plan
        encoded = self.student.encode_source(tokens, plan.rule, plan.spare, plan.limit)
        if not np.isfinite(encoded.probabilities).all():
            raise overflow("the student")
        return encoded

    def _decode_copies(
        self,
        encoded: EncodedSource,
        sentences: np.ndarray,
        copies: np.ndarray,
        scored: bool = False,
    ) -> list[Hypothesis]:
        """Decode one hypothesis for each of [rows] sentences and their [rows, source] copies.

        Unless `scored`, the student's log-probabilities are not computed.
        """
        plan = self.plan
        guide = self.student.guide if plan.ngram_weight else None
        micro_batches = list(self._micro_batches(sentences, copies.sum(axis=1)))
        decoded = []
        for rows, width in micro_batches:
            inputs = encoded.decoder_input(sentences[rows], copies[rows], width, plan.unkpen)
            decoded.append(self._decode_micro_batch(inputs, scored, guided=guide is not None))
        candidates = _join_micro_batches(micro_batches, decoded, len(copies))

        if guide is None:
            chosen = candidates.first()
        else:
            chosen = self._follow_guide(guide, encoded.tokens[sentences], candidates, copies)
        check_overflow(copies, chosen.tokens)
        scores = chosen.scores if scored else None
        return read_hypotheses(copies, chosen.tokens, scores, plan.merges, plan.limit)

    def _decode_micro_batch(self, inputs: DecoderInput, scored: bool, guided: bool) -> Candidates:
        """Ask the student for no more than is needed."""
        if scored:
            return self.student.decode_scored_candidates(inputs)
        if guided:
            return self.student.decode_candidates(inputs)
        tokens = self.student.decode_tokens(inputs)[..., None]
        return Candidates(tokens, np.zeros(tokens.shape, np.float32))

    def _follow_guide(
        self, guide: Guide, sources: np.ndarray, candidates: Candidates, copies: np.ndarray
    ) -> Chosen:
        """Let the n-grams choose among the candidates, for up to the plan's budget at a time."""
        step = rows_within(self.plan.budget, int(copies.sum(axis=1).max()))
        weight = self.plan.ngram_weight
        tokens = []
        scores = []
        for start in range(0, len(sources), step):
            rows = slice(start, start + step)
            chosen = guide.search(
                np, weight, sources[rows], candidates.tokens[rows], candidates.scores[rows]
            )
            tokens.append(chosen.tokens)
            scores.append(chosen.scores)
        return Chosen(np.concatenate(tokens), np.concatenate(scores))

    # Noisy parallel decoding.

    def _decode_noisy(
        self, encoded: EncodedSource, teacher: TeacherEngine
    ) -> list[list[Hypothesis]]:
        """Return each sentence's distinct outputs, with the teacher's scores and best first."""
        proposed = propose_copies(self.student, encoded, self.plan, int(self._decoding.seed))
        copies = [rows[first_occurrences(rows)] for rows in proposed]
        decoded = self._decode_copies(encoded, _sentence_of_each(copies), np.concatenate(copies))
        drafts = [distinct_hypotheses(own) for own in _split_like(decoded, copies)]
        scored = self._score_drafts(teacher, encoded.tokens, drafts)
        return [self._best_first(own) for own in scored]

    def _score_drafts(
        self, teacher: TeacherEngine, tokens: np.ndarray, drafts: list[list[Hypothesis]]
    ) -> list[list[Hypothesis]]:
        """Return each sentence's drafts with the teacher's scores."""
        memory = teacher.encode_source(tokens)
        sentences = _sentence_of_each(drafts)
        hypotheses = list(chain.from_iterable(drafts))
        lengths = np.array([len(hypothesis.tokens) for hypothesis in hypotheses])
        for rows, width in self._micro_batches(sentences, lengths):
            outputs = padded([hypotheses[row].tokens for row in rows], width)
            scores = teacher.score_outputs(memory.teacher_input(sentences[rows], outputs))
            if np.isnan(scores[outputs != PAD]).any():
                raise overflow("the teacher")
            for row, own in zip(rows, scores, strict=True):
                hypotheses[row] = hypotheses[row]._replace(scores=own[: lengths[row]])
        return _split_like(hypotheses, drafts)

    def _best_first(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        return sorted(hypotheses, key=self.score, reverse=True)

    def score(self, hypothesis: Hypothesis) -> float:
        """Return the summed log-probability over length ** `lenpen`."""
        return float(hypothesis.scores.sum()) / len(hypothesis.scores) ** self._decoding.lenpen

    # All of a sentence's hypotheses, for `fairseq-generate` and `explain`.

    def hypotheses(self, sources: Sequence[Row]) -> list[list[Hypothesis]]:
        """Return each source's distinct outputs with scores, best first. Verifying leaves one."""
        if self._verifier is not None:
            return [[hypothesis] for hypothesis in self.best(sources)]
        return self._in_batches(lambda batch: self._all_drafts(self._pad_sources(batch)), sources)

    def _all_drafts(self, tokens: np.ndarray) -> list[list[Hypothesis]]:
        """Return the scored drafts of each of [sentences, source] tokens. A GPU has its own way."""
        encoded = self._encode_source(tokens)
        if self._ranker is not None:
            return self._decode_noisy(encoded, self._ranker)
        drafts = self._decode_copies(encoded, np.arange(len(tokens)), encoded.copies, scored=True)
        return [[draft] for draft in drafts]

    # Which rows share a call. That must not change a result; see `Sharing`.

    def _in_batches(
        self,
        translate: Callable[[list[Row]], list[_Result]],
        sources: Sequence[Row],
        max_tokens: int | None = None,
        workers: int = 1,
        progress: Progress = no_progress,
    ) -> list[_Result]:
        if self.student.sharing is Sharing.NONE:
            max_tokens = 1  # Each sentence is then a batch of its own.
        return in_batches(translate, sources, max_tokens, workers, progress, self._source_width)

    def _source_width(self, length: int) -> int | None:
        """Return what a source of this length is padded to, or None if its batch decides that."""
        if self.student.sharing is not Sharing.SAME_SHAPE:
            return None
        return min(rounded_up(length), self.source_limit)

    def _pad_sources(self, sources: list[Row]) -> np.ndarray:
        """Return the [sentences, source] tokens of a batch, whose sources have one width."""
        return padded(sources, self._source_width(len(sources[0])))

    def _micro_batches(self, sentences: np.ndarray, lengths: np.ndarray) -> Iterable[Batch]:
        """Group rows into calls, given the [rows] sentences and lengths of their outputs."""
        if self.student.sharing is Sharing.SAME_SHAPE:
            return _by_own_width(sentences.tolist(), lengths.tolist(), self.budget, self.plan.limit)
        return by_length(lengths, self.budget)


def _by_own_width(sentences: list[int], lengths: list[int], budget: int, limit: int) -> list[Batch]:
    """Group rows into batches, so that a row's width depends on its own sentence alone."""
    longest: dict[int, int] = {}
    for sentence, length in zip(sentences, lengths, strict=True):
        longest[sentence] = max(length, longest.get(sentence, 0))
    rows_by_width: dict[int, list[int]] = {}
    for row, sentence in enumerate(sentences):
        width = min(rounded_up(longest[sentence]), limit)
        rows_by_width.setdefault(width, []).append(row)

    batches = []
    for width, rows in rows_by_width.items():
        count = math.ceil(len(rows) / rows_within(budget, width))
        # The rows are dealt out in turn, so that the batches are all of like size.
        batches += [Batch(np.array(rows[start::count]), width) for start in range(count)]
    return batches


def _join_micro_batches(
    micro_batches: list[Batch], decoded: list[Candidates], rows: int
) -> Candidates:
    """Put the results of several calls back in the order of their rows, padded to one width."""
    first = decoded[0]
    if rows == 1:
        return first
    width = max(micro_batch.width for micro_batch in micro_batches)
    shape = (rows, width, first.tokens.shape[2])
    tokens = np.full(shape, PAD, first.tokens.dtype)
    scores = np.zeros(shape, first.scores.dtype)
    for micro_batch, candidates in zip(micro_batches, decoded, strict=True):
        tokens[micro_batch.rows, : micro_batch.width] = candidates.tokens
        scores[micro_batch.rows, : micro_batch.width] = candidates.scores
    return Candidates(tokens, scores)


def _sentence_of_each(groups: Sequence[Sized]) -> np.ndarray:
    """Return the sentence of each row, given the rows of each sentence."""
    return np.arange(len(groups)).repeat([len(group) for group in groups])


def _split_like(hypotheses: list[Hypothesis], groups: Sequence[Sized]) -> list[list[Hypothesis]]:
    """Cut a list into stretches that are as long as the groups."""
    remaining = iter(hypotheses)
    return [list(islice(remaining, len(group))) for group in groups]
