"""The short table at the end of a cure, from the JSON of `evaluate-lm`."""

import textwrap
from typing import Any, NamedTuple

from tabulate import tabulate

Row = dict[str, Any]

RIVALS = {
    "greedy+repetition_penalty:1.2": "repetition\npenalty 1.2",
    "greedy+block:4": "4-grams\nblocked",
    "greedy+block-own:10": "own 10-grams\nblocked",
}
_OF_THE_MODEL = ("frames", "unseen-frames", "ppl")
"""These take no account of a search, so they would credit a rival with what it cannot write."""
_HARDLY = 0.05
_CHANCE = 0.05


class _Figure(NamedTuple):
    title: str
    table: str
    column: str
    form: str = ".1%"
    better: int = -1
    """The sign of a change for the better."""


_FIGURES = (
    _Figure("Answers that loop", "report", "loop"),
    _Figure("Answers that end", "report", "end", better=1),
    _Figure("Repeated 4-grams", "report", "seq-rep-4"),
    _Figure("Echoes of the prompt", "report", "echo"),
    _Figure("Wrong frame tokens", "report", "frames"),
    _Figure("Wrong frames, unseen kinds", "report", "unseen-frames"),
    _Figure("Perplexity of given answers", "report", "ppl", ".2f"),
    _Figure("Sentences copied", "sentences", "holds", better=1),
    _Figure("Passages copied", "passages", "holds", better=1),
)


def _systems(table: dict[str, Any]) -> list[Row]:
    return [row for row in table["rows"] if row["search"]]


def looping(table: dict[str, Any]) -> str:
    """A sentence on how much the first model loops."""
    share = _systems(table)[0]["loop"]
    total = len(table["prefixes"])
    found = f"As it came, the model loops in {round(share * total)} of {total} held-out answers."
    return found + " It hardly loops, so a cure has little to gain." * (share <= _HARDLY)


def summary(tables: dict[str, dict[str, Any]]) -> str:
    """Each table has the model as it came, then its `RIVALS`, then the cured model."""
    lines = []
    worse = []
    for figure in _FIGURES:
        before, *rivals, after = _systems(tables[figure.table])
        if figure.column not in before or figure.column not in after:
            continue
        if figure.column in _OF_THE_MODEL:
            rivals = [{}] * len(rivals)
        values = [row.get(figure.column) for row in (before, after, *rivals)]
        cells = ["" if value is None else format(value, figure.form) for value in values]
        lines.append([figure.title, *cells])
        change = after[figure.column] - before[figure.column]
        if change * figure.better < 0 and cells[0] != cells[1]:
            p = after["p-values"][figure.column]
            doubt = "which may be chance" if p > _CHANCE else "which is unlikely to be chance"
            worse.append(f"- {figure.title}: from {cells[0]} to {cells[1]}, {doubt} (p = {p:.3f}).")
    headings = ["", "before", "after", *RIVALS.values()]
    aligned = ["left", *["right"] * (len(headings) - 1)]
    note = looping(tables["report"]) + " The last three columns need no training."
    return "\n\n".join(
        [
            tabulate(lines, headings, disable_numparse=True, colalign=aligned),
            textwrap.fill(note, 100),
            "\n".join(["These got worse:", *worse])
            if worse
            else "None of these figures got worse.",
        ]
    )
