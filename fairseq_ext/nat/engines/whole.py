"""One pass or NPD from start to end on the device, in fixed shapes, out of the usual stages."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_ext.nat.engines.stages import StudentStages, TeacherStages
from fairseq_ext.ops.padding import right_padded
from fairseq_ext.ops.stretching import adjacent_repeats
from fairseq_ext.runtime.engine import PAD
from fairseq_ext.runtime.search import Plan


class Decoded(NamedTuple):
    """Each row is one candidate of one sentence. Duplicates are scored like the rest."""

    copies: Tensor
    """[rows, source]"""
    outputs: Tensor
    """[rows, width], before repeats are merged. A row whose copies exceed the width is useless."""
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
        plan = self.plan
        states, embeddings, probabilities, own = self.encode(tokens)
        copies = self._propose(tokens, probabilities, own, proposals)
        sentences = None
        if self.teacher:
            sentences = torch.arange(len(copies), device=tokens.device) // plan.candidates
            (memory,) = self.teacher.read(tokens)
        found, step = [], max(plan.budget // width, 1) if self.teacher else len(copies)
        for start in range(0, len(copies), step):
            rows = None if sentences is None else sentences[start : start + step]
            given = (
                tokens,
                states,
                embeddings,
                rows,
                copies[start : start + step],
                width,
                plan.unkpen,
            )
            outputs, *scores = self.student.decode(*given, scored=scored and not self.teacher)
            if self.teacher and rows is not None:
                scores = self.teacher.rank(tokens, memory, rows, self.merged(outputs))
            found.append(
                (outputs, scores[0] if scores else probabilities.new_empty(len(outputs), 0))
            )
        outputs, log_probs = (
            parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*found, strict=True)
        )
        return Decoded(copies, outputs, log_probs, probabilities)

    def merged(self, outputs: Tensor) -> Tensor:
        """[rows, width] -> the same, as the teacher is to read it."""
        if not self.plan.merges:
            return outputs
        repeats = adjacent_repeats(outputs)
        return outputs.masked_fill(repeats, PAD).gather(1, right_padded(repeats))

    def _propose(self, tokens: Tensor, probabilities: Tensor, own: Tensor, given: Tensor) -> Tensor:
        """The copies to try: [rows, source]."""
        plan = self.plan
        if given.size(1) == 0:
            return own
        if not plan.k_best:
            (given,) = self.student.draw(probabilities, given, plan.temperature)
        (copies,) = self.student.fit(tokens, probabilities, given, plan.spare, plan.limit)
        return (copies if plan.k_best else torch.cat([own[:, None], copies], dim=1)).flatten(0, 1)
