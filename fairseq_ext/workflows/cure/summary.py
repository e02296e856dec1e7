"""The short table at the end of a cure, from the results of `evaluate-lm`."""

import textwrap
from typing import NamedTuple

from tabulate import tabulate

from fairseq_ext.evaluate.formats import WIDTH, RowRecord, TableRecord

GREEDY = "greedy"
SERVING = "temperature:0.7"
"""A search with which chat models are often served."""
RIVALS = {
    "greedy+dry:0.8+dry_window:1024": "DRY 0.8,\nwindow\n1024",
    "greedy+presence_penalty:1.5": "presence\npenalty\n1.5",
    "greedy+repetition_penalty:1.2": "repetition\npenalty\n1.2",
    "greedy+block-own:10": "own\n10-grams\nblocked",
}
"""The searches that fight loops without any training, each with the heading of its column.

With llama.cpp's default window of 64 tokens, DRY leaves three times as many loops.
"""
_HARDLY_LOOPS = 0.05
_LOOPS_ENDED = 0.02
_ENOUGH_ANSWERS = 20
_LOOP_TOKENS = 100  # A loop of 60 words, and what leads to it, take about so many.
_MOST = 0.5
_SIGNIFICANCE = 0.05


class CureTables(NamedTuple):
    """A cure's measurements. Each has the model as it came, its `RIVALS`, and the cured model."""

    report: TableRecord
    """On the held-out prompts. It has both models under the `SERVING` search too."""
    sentences: TableRecord
    """On requests to copy a sentence."""
    passages: TableRecord
    """On requests to copy a passage."""


class _Comparison(NamedTuple):
    """The rows of one table, by their roles. Their p-values are against the first greedy row."""

    before: RowRecord
    after: RowRecord
    rivals: dict[str, RowRecord]
    """By their searches."""

    @classmethod
    def from_table(cls, table: TableRecord, search: str = GREEDY) -> "_Comparison":
        before, after = (row for row in table.rows if row.search == search)
        rivals = {row.search: row for row in table.rows if row.search and row.search in RIVALS}
        return cls(before, after, rivals)

    def without_rivals(self) -> "_Comparison":
        return self._replace(rivals={})


class _Figure(NamedTuple):
    """One line of the summary."""

    title: str
    rows: _Comparison
    column: str
    form: str = ".1%"
    better: str | None = "lower"
    """`lower` or `higher`, or None for a figure that is shown and not judged."""

    @property
    def is_measured(self) -> bool:
        return self.column in self.rows.before.figures and self.column in self.rows.after.figures

    def cell(self, row: RowRecord | None) -> str:
        value = None if row is None else row.figures.get(self.column)
        return "" if value is None else format(value, self.form)

    def cells(self) -> list[str]:
        rivals = [self.rows.rivals.get(search) for search in RIVALS]
        rows = [self.rows.before, self.rows.after, *rivals]
        return [self.title, *(self.cell(row) for row in rows)]

    def is_worse(self, row: RowRecord | None) -> bool:
        """Whether a row is worse than the model as it came, by enough to show in its cell."""
        if row is None or self.better is None:
            return False
        if self.cell(row) in ("", self.cell(self.rows.before)):
            return False
        before = self.rows.before.figures[self.column]
        value = row.figures[self.column]
        return value < before if self.better == "higher" else value > before

    def is_harmed_by(self, search: str) -> bool:
        """Whether a rival has made it worse, by more than chance would."""
        row = self.rows.rivals.get(search)
        if row is None or not self.is_worse(row):
            return False
        return row.p_values[self.column] <= _SIGNIFICANCE

    def describe_change(self) -> str:
        before = self.cell(self.rows.before)
        after = self.cell(self.rows.after)
        p = self.rows.after.p_values[self.column]
        doubt = "which may be chance" if p > _SIGNIFICANCE else "which is unlikely to be chance"
        return f"- {self.title}: from {before} to {after}, {doubt} (p = {p:.3f})."


def _list_figures(tables: CureTables) -> list[_Figure]:
    report = _Comparison.from_table(tables.report)
    serving = _Comparison.from_table(tables.report, SERVING).without_rivals()
    sentences = _Comparison.from_table(tables.sentences)
    passages = _Comparison.from_table(tables.passages)
    return [
        _Figure("Answers that loop", report, "loop"),
        _Figure(f"The same at {SERVING.replace(':', ' ')}", serving, "loop", better=None),
        _Figure("Answers that end", report, "end", better="higher"),
        _Figure("Tokens in an answer", report, "length", form=".0f", better=None),
        _Figure("Repeated 4-grams", report, "seq-rep-4"),
        _Figure("Echoes of the prompt", report, "echo"),
        _Figure("Wrong in structured text", report, "frames"),
        _Figure("Wrong in YAML and LaTeX", report, "unseen-frames"),
        # A search plays no part in a perplexity.
        _Figure("Perplexity of given answers", report.without_rivals(), "ppl", form=".2f"),
        _Figure("Sentences copied", sentences, "holds", better="higher"),
        _Figure("Passages copied", passages, "holds", better="higher"),
    ]


def _describe_looping(report: _Comparison, total: int) -> str:
    share = report.before.figures["loop"]
    text = f"As it came, the model loops in {round(share * total)} of {total} held-out answers."
    if share > _HARDLY_LOOPS:
        return text
    is_mostly_cut_off = report.before.figures["end"] < _MOST
    if is_mostly_cut_off and report.before.figures["length"] < _LOOP_TOKENS:
        return f"{text} Most were cut off before a loop could show; raise --continuation-length."
    if total < _ENOUGH_ANSWERS:
        return f"{text} Those are too few to tell how often it loops."
    return f"{text} It hardly loops, so a cure has little to gain."


def _uncapitalized(title: str) -> str:
    return title[0].lower() + title[1:]


def _judge_rivals(report: _Comparison, figures: list[_Figure]) -> str:
    """Say which free fixes end the loops as well as the cure, and what each of those harms."""
    enough = max(report.after.figures["loop"], _LOOPS_ENDED)
    loops_before = report.before.figures["loop"]
    lines = []
    for search, row in report.rivals.items():
        loops = row.figures["loop"]
        if loops > enough or loops >= loops_before:
            continue
        name = RIVALS[search].replace("\n", " ")
        harmed = [_uncapitalized(figure.title) for figure in figures if figure.is_harmed_by(search)]
        if harmed:
            line = f"- With {name}, these get worse: {', '.join(harmed)}."
        else:
            line = (
                f"- With {name}, no figure gets worse by more than chance. If your server has "
                "that setting, you may need no cure."
            )
        lines.append(textwrap.fill(line, WIDTH, subsequent_indent="  "))
    if not lines:
        return "No free fix does as much against the loops."
    return "\n".join(["These free fixes do about as much against the loops, or more:", *lines])


def summarize_cure(tables: CureTables) -> str:
    """Lay out the main figures before and after the cure, and judge it and its rivals."""
    figures = [figure for figure in _list_figures(tables) if figure.is_measured]
    headings = ["before", "after", *RIVALS.values()]
    table = tabulate(
        [figure.cells() for figure in figures],
        ["", *headings],
        disable_numparse=True,
        colalign=["left"] + ["right"] * len(headings),
    )
    report = _Comparison.from_table(tables.report)
    note = _describe_looping(report, total=len(tables.report.prefixes))
    note += (
        f" The last {len(RIVALS)} columns are free fixes: settings of a server, with no training."
    )
    parts = [table, textwrap.fill(note, WIDTH)]
    if report.before.figures["loop"] > 0:
        parts.append(_judge_rivals(report, figures))

    changes = [one.describe_change() for one in figures if one.is_worse(one.rows.after)]
    if changes:
        parts.append("\n".join(["With the cure, these got worse:", *changes]))
    else:
        parts.append("With the cure, none of these figures got worse.")
    return "\n\n".join(parts)
