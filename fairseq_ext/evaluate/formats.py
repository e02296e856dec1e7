"""The tables as text that fits a terminal, and as JSON."""

import textwrap
from typing import Any

from tabulate import tabulate

from fairseq_ext.estimates import Estimate, Figures, spread
from fairseq_ext.evaluate.table import Row, Table
from fairseq_ext.files.text import one_line
from fairseq_ext.repeats.loops import loop_start

Grid = list[list[str]]
"""A heading, then the rows."""

WIDTH = 100
_LONGEST_LABEL = 64


def fitted(grid: Grid) -> str:
    """As several tables if it is wider than `WIDTH`, each with the first column and its own few."""
    wrapper = textwrap.TextWrapper(_LONGEST_LABEL, break_on_hyphens=False)  # A flag stays whole.
    rows = [[wrapper.fill(one_line(label)), *cells] for label, *cells in grid]

    def part(columns: list[int]) -> str:
        heading, *body = ([row[i] for i in (0, *columns)] for row in rows)
        return tabulate(body, heading, disable_numparse=True)

    groups: list[list[int]] = [[]]
    for column in range(1, len(grid[0])):
        if groups[-1] and max(map(len, part([*groups[-1], column]).split("\n"))) > WIDTH:
            groups.append([])
        groups[-1].append(column)
    return "\n\n".join(map(part, groups))


def grids(table: Table) -> dict[str, Grid]:
    """The parts of the table, by title. A cell has its interval and p-value on further lines."""
    parts = {
        "Next token": {row.name: (row.next_token, row) for row in table.rows if row.next_token},
        table.words.written: {row.label: (row.text, row) for row in table.rows},
    }
    if table.baseline and table.baseline.next_token:  # Its other searches have the same figures.
        parts["Next token"][table.baseline.name] = table.baseline.next_token, table.baseline
    return {title: _grid(rows) for title, rows in parts.items() if rows}


def legend(table: Table) -> str:
    text = "Ranges are 95% intervals."
    if table.baseline:
        text += f" p is from a paired permutation test against {table.baseline.label}."
    return text


def _grid(rows: dict[str, tuple[Figures, Row]]) -> Grid:
    longest = sorted((figures for figures, _ in rows.values()), key=len, reverse=True)
    columns = list(dict.fromkeys(name for figures in longest for name in figures))
    cells = (
        [name, *(_cell(c, figures.get(c), row.p_values.get(c)) for c in columns)]
        for name, (figures, row) in rows.items()
    )
    return [["", *columns], *cells]


def _cell(name: str, estimate: Estimate | None, p: float | None) -> str:
    if estimate is None:
        return ""
    digits = 0 if "uniq" in name else 1 if name == "length" else 2 if "ppl" in name else 3
    text = f"{estimate.value:.{digits}f}"
    if estimate.interval:
        text += "\n" + "-".join(f"{end:.{digits}f}" for end in estimate.interval)
    if p is not None:
        text += "\np<0.001" if p < 0.001 else f"\np={p:.3f}"
    return text


def as_text(table: Table, shown: int, with_tests: bool) -> str:
    """`shown` evenly spaced prefixes with their continuations, then the figures."""

    def paragraph(title: str, text: str) -> str:
        return f"{title}:\n" + textwrap.indent(textwrap.fill(one_line(text), WIDTH - 4), "    ")

    parts = []
    for i in spread(len(table.prefixes), shown) if shown else ():
        texts = (paragraph(row.label, table.text(row.continuations[i])) for row in table.rows)
        parts.append("\n".join([paragraph(f"{table.words.given} {i}", table.prefixes[i]), *texts]))
    for title, (heading, *rows) in grids(table).items():
        cells = (row if with_tests else [cell.partition("\n")[0] for cell in row] for row in rows)
        parts.append(fitted([[title, *heading[1:]], *cells]))
    notes = [textwrap.fill(legend(table), WIDTH)] * with_tests
    return "\n\n".join([*parts, "\n".join([*notes, table.signature])])


def as_json(table: Table) -> dict[str, Any]:
    def entry(row: Row) -> dict[str, Any]:
        figures = row.next_token | row.text
        texts = list(map(table.text, row.continuations))
        return {
            "model": row.model,
            "search": row.search,
            **{name: figure.value for name, figure in figures.items()},
            "intervals": {name: f.interval for name, f in figures.items() if f.interval},
            "p-values": row.p_values,
            "continuations": texts,
            "loop-starts": list(map(loop_start, texts)),
        }

    return {
        "signature": table.signature,
        "rows": [entry(row) for row in table.rows],
        "prefixes": table.prefixes,
    }
