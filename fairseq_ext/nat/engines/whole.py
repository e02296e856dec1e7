"""One pass or NPD from start to end on the device, in fixed shapes, out of the usual stages."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_ext.gpu.guard import difference, worst
from fairseq_ext.nat.engines.stages import StudentStages, TeacherStages
from fairseq_ext.nat.student.encoder import Encoded
from fairseq_ext.ops.spare import without_fillers
from fairseq_ext.runtime.engine import BOS, PAD
from fairseq_ext.runtime.search import Plan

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


@dataclass(frozen=True)
class WholeSearch:
    plan: Plan
    student: StudentStages
    teacher: TeacherStages | None

    def encode(self, tokens: Tensor) -> list[Tensor]:
        return self.student.encode(tokens, self.plan.rule, self.plan.spare, self.plan.limit)

    def run(self, tokens: Tensor, proposals: Tensor, width: int, scored: bool) -> Decoded:
        """`proposals` is [sentences, any, source]: NPD's uniform draws, or its best fertilities."""
        plan, teacher = self.plan, self.teacher
        states, embeddings, probabilities, own = self.encode(tokens)
        # The probabilities stay on the device. Where they are NaN, so must the outputs be.
        states = states + (0 * probabilities[..., :1]).to(states.dtype)
        decode = partial(
            self.student.decode, tokens, states, embeddings, width=width, unkpen=plan.unkpen
        )
        if teacher is None:
            outputs, *scores = decode(None, own, also="scores" if scored else None)
            return Decoded(own, outputs, scores[0] if scored else own[:, :0], probabilities)

        copies = self._propose(tokens, probabilities, own, proposals)
        sentences = torch.arange(len(copies), device=tokens.device) // plan.candidates
        (memory,) = teacher.read(tokens)
        step, pieces, scores = max(plan.budget // width, 1), [], []
        for rows, part in zip(sentences.split(step), copies.split(step), strict=True):
            pieces += decode(rows, part)
            scores += teacher.rank(tokens, memory, rows, self.merged(pieces[-1]))
        return Decoded(copies, torch.cat(pieces), torch.cat(scores), probabilities)

    def difference(self, tokens: Tensor, found: Decoded) -> float:
        """How far a scored result for one sentence is from the plain stages, on the same models.

        Rounding may tip a fertility or a token either way. So the plain stages are given the
        result's own choices, and it is the probabilities of those that are compared.
        """
        student, unkpen = self.student.model, self.plan.unkpen
        copies, outputs, scores = (part[:_CHECKED_ROWS] for part in found[:3])
        plain = WholeSearch(self.plan, StudentStages(student), None)
        states, embeddings, probabilities, _ = plain.encode(tokens)
        encoded, rows = Encoded(states, embeddings, tokens != PAD), torch.zeros_like(copies[:, 0])
        features, real = student.decoder(encoded, copies, outputs.size(1), rows)
        best = student.decoder.best_tokens(features, real, unkpen, also="scores")[1]
        logits = student.decoder.logits(features)
        ours = student.decoder.log_probs(logits, outputs, real, unkpen)
        gaps = [
            difference(found.probabilities, probabilities),
            difference(ours[real].exp(), best[real].exp()),
        ]
        if self.teacher is not None:
            teacher, outputs = TeacherStages(self.teacher.model), self.merged(outputs)
            (best,) = teacher.rank(tokens, teacher.read(tokens)[0], rows, outputs)
        real = outputs != PAD
        return worst(*gaps, difference(scores[real].exp(), best[real].exp()))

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
