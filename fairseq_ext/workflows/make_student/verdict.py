"""What `make-student` concludes from the results of `evaluate-mt`, and its closing table."""

import textwrap
from typing import NamedTuple

from fairseq_ext.evaluate.formats import WIDTH, format_grid
from fairseq_ext.evaluate.quality import Score
from fairseq_ext.evaluate.quality_table import QualityTable

SLACK = 2.0
"""On Europarl, 3 is a little worse, and less than 2 is no better."""
_INT8_LOSS = 1.0
"""The BLEU of agreement that int8 may cost."""
_FAR_SHORT = 0.75
"""A student falls far short at this share of the agreement of the teacher's own greedy search."""
_UNSURE = 30
"""Below this agreement of that search, the teacher is at fault. On its own text it has about 80."""
_TEACHER_IS_UNSURE = (
    "The teacher's two searches hardly agree, so it is unsure of this text, and no student can "
    "mend that. Check that the text is in its source language, and of a kind that it knows. Read "
    "its translations in report.json before you use the model."
)
_PYTORCH_ENGINES = (None, "fairseq", "transformers")


class StudentScores(NamedTuple):
    one_pass: Score
    """Guided by n-grams, if the student has any."""
    verified: Score | None


class Comparison(NamedTuple):
    """The rows of a table that `make-student` has asked for, by their roles."""

    teacher_beam: Score
    teacher_greedy: Score
    students: list[StudentScores]
    source_numbers: int

    @classmethod
    def from_table(cls, table: QualityTable, students: int, is_verified: bool) -> "Comparison":
        """Name the rows of the teacher's two searches, and of so many forms of one student.

        They come in the order that `evaluate_translators` promises. Each form begins with its
        usual one pass, and ends with its verified row if that was asked for.
        """
        beam, greedy, *student_rows = table.scores.values()
        rows_each = len(student_rows) // students
        forms = []
        for start in range(0, len(student_rows), rows_each):
            rows = student_rows[start : start + rows_each]
            forms.append(
                StudentScores(one_pass=rows[0], verified=rows[-1] if is_verified else None)
            )
        return cls(beam, greedy, forms, table.source_numbers)


class Verdict(NamedTuple):
    precision: str
    falls_short: bool
    """Whether one pass is so far below the teacher that the export should verify by default."""


def judge_trial(greedy: Score, exact: StudentScores, int8: StudentScores) -> Verdict:
    """Choose the export's settings, given the teacher's greedy search and a student's two forms."""
    losses = [exact.one_pass.bleu - int8.one_pass.bleu]
    if exact.verified and int8.verified:
        losses.append(exact.verified.bleu - int8.verified.bleu)
    if max(losses) <= _INT8_LOSS:
        precision = "int8"
        chosen = int8
    else:
        precision = "float32"
        chosen = exact
    return Verdict(precision, falls_short=chosen.one_pass.bleu <= _FAR_SHORT * greedy.bleu)


def summarize_student(report: Comparison, verdict: Verdict, beam: int) -> str:
    """Lay out the export's figures beside the teacher's, with a note on them and some advice."""
    (student,) = report.students
    scores = {
        f"teacher, beam {beam}": report.teacher_beam,
        "teacher, greedy": report.teacher_greedy,
        "student, one pass": student.one_pass,
    }
    if student.verified:
        scores["student, verified"] = student.verified
    grid = [["", "agreement", "chrF", "numbers", "ms, one", "speed-up", "sentences/s"]]
    for name, score in scores.items():
        grid.append([name, *_format_cells(score, report.teacher_beam)])

    note = textwrap.fill(_explain_table(report, verdict), WIDTH)
    advice = textwrap.fill(_advise(report, student, verdict), WIDTH)
    return "\n\n".join([format_grid(grid), note, advice])


def _single_seconds(score: Score) -> float:
    assert score.single_seconds is not None
    return score.single_seconds


def _format_cells(score: Score, teacher: Score) -> list[str]:
    seconds = _single_seconds(score)
    return [
        f"{score.bleu:.1f}",
        f"{score.chrf:.1f}",
        "" if score.numbers is None else f"{score.numbers:.0%}",
        f"{1000 * seconds:.1f}",
        f"{_single_seconds(teacher) / seconds:.1f}",
        f"{score.sentences_per_second:.0f}",
    ]


def _explain_table(report: Comparison, verdict: Verdict) -> str:
    teacher = report.teacher_beam
    engine = "PyTorch" if teacher.engine in _PYTORCH_ENGINES else teacher.engine
    note = (
        f"These are {len(teacher.translations)} held-out sentences, on the CPU. The teacher runs "
        f"on {engine}, and the student in {verdict.precision}. Agreement is BLEU against the "
        "teacher's own translations, not against references."
    )
    if report.source_numbers:
        note += (
            f" The sources have {report.source_numbers} numbers, and that column is the share "
            "that come through."
        )
    return note


def _advise(report: Comparison, student: StudentScores, verdict: Verdict) -> str:
    if report.teacher_greedy.bleu < _UNSURE:
        return _TEACHER_IS_UNSURE
    if not verdict.falls_short:
        advice = "The model translates in one pass."
        if student.verified:
            advice += f" With --verify {SLACK:g}, the teacher checks each word."
        return advice

    if student.verified:
        outcome = "so the model verifies by default; `translate --verify inf` turns that off."
        if _single_seconds(student.verified) > _single_seconds(report.teacher_beam):
            outcome += " With such drafts, that is slower than the teacher alone."
    else:
        outcome = "which cannot verify it."
    return (
        f"One pass falls far short of the teacher, {outcome} More text and a higher --max-update "
        "bring it closer."
    )
