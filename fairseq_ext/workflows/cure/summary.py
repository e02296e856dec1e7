"""The short table at the end of a cure, from the results of `evaluate-lm`."""

import textwrap
from typing import NamedTuple

from tabulate import tabulate

from fairseq_ext.evaluate.formats import WIDTH, RowRecord, TableRecord

RIVALS = {
    "greedy+repetition_penalty:1.2": "repetition\npenalty 1.2",
    "greedy+block:4": "4-grams\nblocked",
    "greedy+block-own:10": "own 10-grams\nblocked",
}
"""The searches that fight loops without any training, each with the heading of its column."""
_INDEPENDENT_OF_SEARCH = ("frames", "unseen-frames", "ppl")
"""These take no account of a search, so they would credit a rival with what it cannot write."""
_HARDLY_LOOPS = 0.05
_SIGNIFICANCE = 0.05


class CureTables(NamedTuple):
    """A cure's measurements. Each has the model as it came, its `RIVALS`, and the cured model."""

    report: TableRecord
    """On the held-out prompts."""
    sentences: TableRecord
    """On requests to copy a sentence."""
    passages: TableRecord
    """On requests to copy a passage."""


class _Comparison(NamedTuple):
    """The rows of one table, by their roles."""

    before: RowRecord
    rivals: list[RowRecord]
    after: RowRecord

    @classmethod
    def from_table(cls, table: TableRecord) -> "_Comparison":
        before, *rivals, after = _model_rows(table)
        return cls(before, rivals, after)


class _Figure(NamedTuple):
    """One line of the summary."""

    title: str
    rows: _Comparison
    column: str
    form: str = ".1%"
    higher_is_better: bool = False

    @property
    def is_measured(self) -> bool:
        return self.column in self.rows.before.figures and self.column in self.rows.after.figures

    def cell(self, row: RowRecord) -> str:
        value = row.figures.get(self.column)
        return "" if value is None else format(value, self.form)

    def cells(self) -> list[str]:
        cells = [self.title, self.cell(self.rows.before), self.cell(self.rows.after)]
        for rival in self.rows.rivals:
            cells.append("" if self.column in _INDEPENDENT_OF_SEARCH else self.cell(rival))
        return cells

    @property
    def got_worse(self) -> bool:
        """Whether the cure has made it worse, by enough to show in its cells."""
        if self.cell(self.rows.before) == self.cell(self.rows.after):
            return False
        before = self.rows.before.figures[self.column]
        after = self.rows.after.figures[self.column]
        return after < before if self.higher_is_better else after > before

    def describe_change(self) -> str:
        before = self.cell(self.rows.before)
        after = self.cell(self.rows.after)
        p = self.rows.after.p_values[self.column]
        doubt = "which may be chance" if p > _SIGNIFICANCE else "which is unlikely to be chance"
        return f"- {self.title}: from {before} to {after}, {doubt} (p = {p:.3f})."


def _list_figures(tables: CureTables) -> list[_Figure]:
    report = _Comparison.from_table(tables.report)
    sentences = _Comparison.from_table(tables.sentences)
    passages = _Comparison.from_table(tables.passages)
    return [
        _Figure("Answers that loop", report, "loop"),
        _Figure("Answers that end", report, "end", higher_is_better=True),
        _Figure("Repeated 4-grams", report, "seq-rep-4"),
        _Figure("Echoes of the prompt", report, "echo"),
        _Figure("Wrong in structured text", report, "frames"),
        _Figure("Wrong in its unseen kinds", report, "unseen-frames"),
        _Figure("Perplexity of given answers", report, "ppl", form=".2f"),
        _Figure("Sentences copied", sentences, "holds", higher_is_better=True),
        _Figure("Passages copied", passages, "holds", higher_is_better=True),
    ]


def _model_rows(table: TableRecord) -> list[RowRecord]:
    """List the rows that a model has written, which leaves out the given answers."""
    return [row for row in table.rows if row.search]


def describe_looping(table: TableRecord) -> str:
    """Say how much the table's first model loops."""
    share = _model_rows(table)[0].figures["loop"]
    total = len(table.prefixes)
    text = f"As it came, the model loops in {round(share * total)} of {total} held-out answers."
    if share <= _HARDLY_LOOPS:
        text += " It hardly loops, so a cure has little to gain."
    return text


def summarize_cure(tables: CureTables) -> str:
    """Lay out the main figures before and after the cure, and name those that got worse."""
    figures = [figure for figure in _list_figures(tables) if figure.is_measured]
    headings = ["before", "after", *RIVALS.values()]
    table = tabulate(
        [figure.cells() for figure in figures],
        ["", *headings],
        disable_numparse=True,
        colalign=["left"] + ["right"] * len(headings),
    )
    note = describe_looping(tables.report) + " The last three columns need no training."

    changes = [figure.describe_change() for figure in figures if figure.got_worse]
    if changes:
        verdict = "\n".join(["These got worse:", *changes])
    else:
        verdict = "None of these figures got worse."
    return "\n\n".join([table, textwrap.fill(note, WIDTH), verdict])
