"""What `make-student` concludes from the JSON of `evaluate-mt`, and the table that it ends with."""

import textwrap
from typing import Any, NamedTuple

from fairseq_ext.evaluate.formats import WIDTH, fitted

Table = dict[str, Any]
Row = dict[str, Any]

SLACK = 2
"""On Europarl, 3 is a little worse, and less than 2 is no better."""
_VERIFIED = f"verified, slack {SLACK}"
_INT8_LOSS = 1.0
"""The BLEU of agreement that int8 may cost."""
_FAR_SHORT = 0.75
"""Of the agreement of the teacher's own greedy search."""
_UNSURE = 30
"""Below this agreement of that search, the teacher is at fault. On its own text it has about 80."""
_TEACHER_IS_UNSURE = (
    "The teacher's two searches hardly agree, so it is unsure of this text, and no student can "
    "mend that. Check that the text is in its source language, and of a kind that it knows. Read "
    "its translations in report.json before you use the model."
)


class Verdict(NamedTuple):
    precision: str
    falls_short: bool


def _rows(table: Table, part: str) -> list[Row]:
    return [row for row in table["rows"] if part in row["system"]]


def _one_pass(table: Table) -> list[Row]:
    return _rows(table, "guided") or _rows(table, "one pass")


def judge(table: Table) -> Verdict:
    """The table has the teacher's greedy search, the checkpoint, and then its export in int8."""
    ways = [rows for rows in (_one_pass(table), _rows(table, _VERIFIED)) if rows]
    is_sound = all(exact["bleu"] - int8["bleu"] <= _INT8_LOSS for exact, int8 in ways)
    (greedy,), one_pass = _rows(table, "teacher, greedy"), ways[0][is_sound]
    falls_short = one_pass["bleu"] <= _FAR_SHORT * greedy["bleu"]
    return Verdict("int8" if is_sound else "float32", falls_short)


def summary(table: Table, verdict: Verdict) -> str:
    """The table has the teacher's searches, and then the export's."""
    teachers = _rows(table, "teacher, ")
    verified = _rows(table, _VERIFIED)
    first = teachers[0]
    rows = {", ".join(r["system"].split(", ")[:2]): r for r in teachers}
    rows["student, one pass"] = _one_pass(table)[0]
    if verified:
        rows["student, verified"] = verified[0]
    grid = [["", "agreement", "chrF", "numbers", "ms, one", "speed-up", "sentences/s"]]
    grid += (
        [
            name,
            f"{row['bleu']:.1f}",
            f"{row['chrf']:.1f}",
            "" if row["numbers"] is None else f"{row['numbers']:.0%}",
            f"{1000 * row['single_seconds']:.1f}",
            f"{first['single_seconds'] / row['single_seconds']:.1f}",
            f"{row['sentences_per_second']:.0f}",
        ]
        for name, row in rows.items()
    )
    engine = first["system"].partition(", ")[2].partition(", ")[2] or "PyTorch"
    note = (
        f"These are {len(first['translations'])} held-out sentences, on the CPU. The teacher runs "
        f"on {engine}, and the student in {verdict.precision}. Agreement is BLEU against the "
        "teacher's own translations, not against references."
    )
    if count := table["source_numbers"]:
        note += (
            f" The sources have {count} numbers, and that column is the share that come through."
        )
    is_slower = any(row["single_seconds"] > first["single_seconds"] for row in verified)
    advice = _advice(verdict.falls_short, bool(verified), is_slower)
    if any(row["bleu"] < _UNSURE for row in _rows(table, "teacher, greedy")):
        advice = _TEACHER_IS_UNSURE
    return "\n\n".join([fitted(grid), *(textwrap.fill(text, WIDTH) for text in (note, advice))])


def _advice(falls_short: bool, can_verify: bool, is_slower: bool) -> str:
    if not falls_short:
        offer = f" With --verify {SLACK}, the teacher checks each word." if can_verify else ""
        return f"The model translates in one pass.{offer}"
    if can_verify:
        result = "so the model verifies by default; `translate --verify inf` turns that off."
        result += " With such drafts, that is slower than the teacher alone." * is_slower
    else:
        result = "which cannot verify it."
    return (
        f"One pass falls far short of the teacher, {result} More text and a higher --max-update "
        "bring it closer."
    )
