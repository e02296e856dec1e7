"""One pass or NPD from start to end on the device, in fixed shapes, out of the usual stages."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.gpu.guard import relative_difference, worst_difference
from fairseq_ext.nat.engines.eager import to_host
from fairseq_ext.nat.engines.stages import EncodedTensors, StudentStages, TeacherStages
from fairseq_ext.ops.ctc import without_fillers
from fairseq_ext.runtime.batching import rows_within
from fairseq_ext.runtime.search.decoding import Plan
from fairseq_ext.runtime.search.guidance import Candidates, Chosen, Guide
from fairseq_ext.tokenization.special_ids import BOS, PAD

_CHECKED_ROWS = 8


class Decoded(NamedTuple):
    """Each row is one candidate of one sentence. Duplicates are scored like the rest."""

    copies: Tensor
    """[rows, source]"""
    outputs: Tensor
    """[rows, width], with repeats and blanks. A row whose copies exceed the width is useless."""
    scores: Tensor
    """[rows, width]: the student's; or the teacher's, of the merged output; or [rows, 0]."""
    probabilities: Tensor
    """[sentences, source, classes]"""
    candidates: Tensor
    """[first rows, width, candidates], which the outputs were chosen from."""
    candidate_scores: Tensor
    """The same shape. They are log-probabilities if the rows are scored by the student."""

    def first_rows(self, count: int) -> "Decoded":
        return self._replace(
            copies=self.copies[:count],
            outputs=self.outputs[:count],
            scores=self.scores[:count],
            candidates=self.candidates[:count],
            candidate_scores=self.candidate_scores[:count],
        )


@dataclass(frozen=True)
class WholeSearch:
    """What a CUDA graph holds. No method but `measure_difference` reads a value back."""

    plan: Plan
    student: StudentStages
    teacher: TeacherStages | None
    guide: Guide | None
    """With its arrays on the device."""

    def encode_source(self, tokens: Tensor) -> EncodedTensors:
        return self.student.encode_source(tokens, self.plan.rule, self.plan.spare, self.plan.limit)

    def translate_batch(
        self, tokens: Tensor, proposals: Tensor, width: int, scored: bool
    ) -> Decoded:
        """Decode [sentences, source] tokens into outputs of this width.

        Args:
            proposals: [sentences, any, source]: NPD's uniform draws, or its best fertilities.
            scored: whether the student's log-probabilities are wanted.
        """
        encoded = self.encode_source(tokens)
        # The probabilities stay on the device. Where they are NaN, so must the outputs be.
        zero_or_nan = (0 * encoded.probabilities[..., :1]).to(encoded.states.dtype)
        encoded = encoded._replace(states=encoded.states + zero_or_nan)
        if self.teacher is not None:
            return self._decode_noisy(self.teacher, tokens, encoded, proposals, width)

        chosen, candidates = self._decode_copies(
            tokens, encoded, None, encoded.copies, width, scored
        )
        return Decoded(
            copies=encoded.copies,
            outputs=chosen.tokens,
            scores=chosen.scores if scored else encoded.copies[:, :0],
            probabilities=encoded.probabilities,
            candidates=candidates.tokens,
            candidate_scores=candidates.scores,
        )

    def _decode_copies(
        self,
        tokens: Tensor,
        encoded: EncodedTensors,
        rows: Tensor | None,
        copies: Tensor,
        width: int,
        scored: bool,
    ) -> tuple[Chosen, Candidates]:
        """Return the outputs for some copies, and the candidates that they were chosen from."""
        plan = self.plan
        choices = self.student.decode_copies(
            tokens, encoded.states, encoded.embeddings, rows, copies, width, plan.unkpen
        )
        if scored:
            choices = choices.normalized()
        candidates = Candidates(choices.candidates, choices.scores)
        if self.guide is None or not plan.ngram_weight:
            return Chosen(choices.outputs, choices.scores[..., 0]), candidates
        sources = tokens if rows is None else tokens[rows]
        chosen = self.guide.search(
            torch, plan.ngram_weight, sources, candidates.tokens, candidates.scores
        )
        return chosen, candidates

    def _decode_noisy(
        self,
        teacher: TeacherStages,
        tokens: Tensor,
        encoded: EncodedTensors,
        proposals: Tensor,
        width: int,
    ) -> Decoded:
        """Decode every candidate, and have the teacher score it, a micro-batch at a time."""
        copies = self._propose_copies(tokens, encoded, proposals)
        sentences = torch.arange(len(copies), device=tokens.device) // self.plan.candidates
        memory = teacher.encode_source(tokens)
        step = rows_within(self.plan.budget, width)
        outputs = []
        scores = []
        all_candidates = []
        for rows, own_copies in zip(sentences.split(step), copies.split(step), strict=True):
            chosen, candidates = self._decode_copies(
                tokens, encoded, rows, own_copies, width, scored=False
            )
            texts = self._merge_outputs(chosen.tokens)
            outputs.append(chosen.tokens)
            scores.append(teacher.score_outputs(tokens, memory, rows, texts))
            all_candidates.append(candidates)
        return Decoded(
            copies=copies,
            outputs=torch.cat(outputs),
            scores=torch.cat(scores),
            probabilities=encoded.probabilities,
            candidates=all_candidates[0].tokens,
            candidate_scores=all_candidates[0].scores,
        )

    def _propose_copies(self, tokens: Tensor, encoded: EncodedTensors, proposals: Tensor) -> Tensor:
        """Return the copies to try: [sentences * candidates, source]."""
        plan = self.plan
        student = self.student
        probabilities = encoded.probabilities
        if proposals.size(1) == 0:
            return encoded.copies
        if plan.k_best:
            copies = student.count_copies(tokens, probabilities, proposals, plan.spare, plan.limit)
        else:
            samples = student.sample_fertilities(probabilities, proposals, plan.temperature)
            sampled = student.count_copies(tokens, probabilities, samples, plan.spare, plan.limit)
            copies = torch.cat([encoded.copies[:, None], sampled], dim=1)
        return copies.flatten(0, 1)

    def _merge_outputs(self, outputs: Tensor) -> Tensor:
        """Return [rows, width] outputs as the teacher is to read them, in the same shape."""
        return without_fillers(outputs, BOS, PAD) if self.plan.merges else outputs

    def measure_difference(self, tokens: Tensor, found: Decoded) -> float:
        """Return how far a scored result for one sentence is from the reference implementation.

        That is the plain stages, on the same models. Rounding may tip a fertility or a token either
        way. So they are given the result's own choices, and it is the probabilities of those that
        are compared.
        """
        plan = self.plan
        student = StudentStages(self.student.model)
        decoder = student.model.decoder
        found = found.first_rows(min(len(found.candidates), _CHECKED_ROWS))
        rows = torch.zeros_like(found.copies[:, 0])
        width = found.outputs.size(1)
        real = found.outputs != PAD
        encoded = student.encode_source(tokens, plan.rule, plan.spare, plan.limit)
        reference = student.decode_copies(
            tokens, encoded.states, encoded.embeddings, rows, found.copies, width, plan.unkpen
        ).normalized()
        in_fertilities = relative_difference(found.probabilities, encoded.probabilities)

        # Each position's first candidate must be as likely as the best token.
        first_scores = decoder.log_probs(reference, found.candidates[..., 0], plan.unkpen)
        best_scores = reference.scores[..., 0]
        in_best = relative_difference(first_scores[real].exp(), best_scores[real].exp())

        shares = found.candidate_scores.softmax(dim=2)
        reference_shares = reference.scores.softmax(dim=2)
        in_candidates = relative_difference(shares[real], reference_shares[real])

        in_outputs = self._share_of_wrong_outputs(student.guide, tokens[rows], found)

        if self.teacher is None:
            outputs = found.outputs
            scores = decoder.log_probs(reference, outputs, plan.unkpen)
        else:
            teacher = TeacherStages(self.teacher.model, kernels=None)
            outputs = self._merge_outputs(found.outputs)
            scores = teacher.score_outputs(tokens, teacher.encode_source(tokens), rows, outputs)
        is_scored = outputs != PAD
        in_scores = relative_difference(found.scores[is_scored].exp(), scores[is_scored].exp())
        return worst_difference(in_fertilities, in_best, in_candidates, in_outputs, in_scores)

    def _share_of_wrong_outputs(
        self, guide: Guide | None, sources: Tensor, found: Decoded
    ) -> float:
        """Return the share of the outputs that the host would not choose from their candidates."""
        weight = self.plan.ngram_weight
        candidates = to_host(found.candidates)
        if guide is None or not weight:
            expected = candidates[..., 0]
        else:
            scores = to_host(found.candidate_scores)
            expected = guide.search(np, weight, to_host(sources), candidates, scores).tokens
        return float((to_host(found.outputs) != expected).mean())
