"""One pass or NPD from start to end on the device, in fixed shapes, out of the usual stages."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.gpu.guard import difference, worst
from fairseq_ext.nat.engines.stages import StudentStages, TeacherStages
from fairseq_ext.ops.spare import without_fillers
from fairseq_ext.runtime.search.guidance import Guide
from fairseq_ext.runtime.search.search import Plan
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


@dataclass(frozen=True)
class WholeSearch:
    plan: Plan
    student: StudentStages
    teacher: TeacherStages | None
    guide: Guide | None
    """With its arrays on the device."""

    def encode(self, tokens: Tensor) -> list[Tensor]:
        return self.student.encode(tokens, self.plan.rule, self.plan.spare, self.plan.limit)

    def run(self, tokens: Tensor, proposals: Tensor, width: int, scored: bool) -> Decoded:
        """`proposals` is [sentences, any, source]: NPD's uniform draws, or its best fertilities."""
        plan = self.plan
        teacher = self.teacher
        states, embeddings, probabilities, own = self.encode(tokens)
        # The probabilities stay on the device. Where they are NaN, so must the outputs be.
        states = states + (0 * probabilities[..., :1]).to(states.dtype)
        guide = self.guide if plan.ngram_weight else None

        def decode(rows: Tensor | None, copies: Tensor) -> tuple[Tensor, ...]:
            given = tokens, states, embeddings, rows, copies, width, plan.unkpen
            found = self.student.decode_all(*given)
            top = (found.normalized() if scored else found)[3:]
            if guide is None:
                return found.outputs, top[1][..., 0], *top
            sources = tokens if rows is None else tokens[rows]
            return *guide.search(torch, plan.ngram_weight, sources, *top), *top

        if teacher is None:
            outputs, scores, *top = decode(None, own)
            return Decoded(own, outputs, scores if scored else own[:, :0], probabilities, *top)

        copies = self._propose(tokens, probabilities, own, proposals)
        sentences = torch.arange(len(copies), device=tokens.device) // plan.candidates
        (memory,) = teacher.read(tokens)
        step = max(plan.budget // width, 1)
        micro_batches = []
        ranks = []
        for rows, part in zip(sentences.split(step), copies.split(step), strict=True):
            micro_batches.append(decode(rows, part))
            ranks += teacher.rank(tokens, memory, rows, self.merged(micro_batches[-1][0]))
        outputs = torch.cat([micro_batch[0] for micro_batch in micro_batches])
        return Decoded(copies, outputs, torch.cat(ranks), probabilities, *micro_batches[0][2:])

    def difference(self, tokens: Tensor, found: Decoded) -> float:
        """How far a scored result for one sentence is from the plain stages, on the same models.

        Rounding may tip a fertility or a token either way. So the plain stages are given the
        result's own choices, and it is the probabilities of those that are compared.
        """
        student = StudentStages(self.student.model)
        count = len(found.candidates[:_CHECKED_ROWS])
        copies, outputs, scores, candidates, top = (x[:count] for x in (*found[:3], *found[4:]))
        states, embeddings, probabilities, _ = replace(self, student=student).encode(tokens)
        rows = torch.zeros_like(copies[:, 0])
        real = outputs != PAD
        given = tokens, states, embeddings, rows, copies, outputs.size(1), self.plan.unkpen
        plain = student.decode_all(*given).normalized()

        ours = student.model.decoder.log_probs(plain, candidates[..., 0], self.plan.unkpen)
        gaps = [
            difference(found.probabilities, probabilities),
            difference(ours[real].exp(), plain.scores[..., 0][real].exp()),
            difference(*(x.softmax(dim=2)[real] for x in (top, plain.scores))),
        ]
        expected = candidates[..., 0].cpu().numpy()
        if self.plan.ngram_weight and (guide := student.guide):
            arrays = (x.cpu().numpy() for x in (tokens[rows], candidates, top))
            expected = guide.search(np, self.plan.ngram_weight, *arrays)[0]
        gaps.append(float((outputs.cpu().numpy() != expected).mean()))
        if self.teacher is None:
            theirs = student.model.decoder.log_probs(plain, outputs, self.plan.unkpen)
        else:
            teacher = TeacherStages(self.teacher.model, None)
            outputs = self.merged(outputs)
            (theirs,) = teacher.rank(tokens, teacher.read(tokens)[0], rows, outputs)
        real = outputs != PAD
        return worst(*gaps, difference(scores[real].exp(), theirs[real].exp()))

    def merged(self, outputs: Tensor) -> Tensor:
        """[rows, width] -> the same, as the teacher is to read it."""
        return without_fillers(outputs, BOS, PAD) if self.plan.merges else outputs

    def _propose(self, tokens: Tensor, probabilities: Tensor, own: Tensor, given: Tensor) -> Tensor:
        """The copies to try: [rows, source]."""
        plan = self.plan
        if given.size(1) == 0:
            return own
        if not plan.k_best:
            (given,) = self.student.draw(probabilities, given, plan.temperature)
        (copies,) = self.student.fit(tokens, probabilities, given, plan.spare, plan.limit)
        return (copies if plan.k_best else torch.cat([own[:, None], copies], dim=1)).flatten(0, 1)
