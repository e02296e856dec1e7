"""The table of `evaluate-lm` as JSON, and tables as text that fits a terminal."""

import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from tabulate import tabulate

from fairseq_ext.estimates import Estimate, Figures, evenly_spaced
from fairseq_ext.evaluate.table import Row, Table
from fairseq_ext.files.display import one_line
from fairseq_ext.repeats.loops import loop_start

Grid = list[list[str]]
"""A heading, then the rows."""

WIDTH = 100
_LONGEST_LABEL = 64
_INDENT = "    "
_SMALLEST_P = 0.001


def format_grid(grid: Grid) -> str:
    """Lay a grid out as a table, or as several if it is wider than `WIDTH`.

    Each of those repeats the first column, which holds the labels.
    """
    wrapper = textwrap.TextWrapper(_LONGEST_LABEL, break_on_hyphens=False)  # A flag stays whole.
    labels = [wrapper.fill(one_line(row[0])) for row in grid]

    def format_columns(columns: list[int]) -> str:
        rows = []
        for label, row in zip(labels, grid, strict=True):
            cells = [row[column] for column in columns]
            rows.append([label, *cells])
        heading, *body = rows
        return tabulate(body, heading, disable_numparse=True)

    tables = []
    columns: list[int] = []
    for column in range(1, len(grid[0])):
        if columns and _width_of(format_columns([*columns, column])) > WIDTH:
            tables.append(format_columns(columns))
            columns = []
        columns.append(column)
    tables.append(format_columns(columns))
    return "\n\n".join(tables)


def _width_of(text: str) -> int:
    return max(len(line) for line in text.split("\n"))


class _GridRow(NamedTuple):
    figures: Figures
    p_values: dict[str, float]


def build_grids(table: Table) -> dict[str, Grid]:
    """Make the parts of the table, by title. A cell has its interval and p-value on more lines."""
    next_token = {}
    for row in table.rows:
        if row.next_token:
            next_token[row.name] = _GridRow(row.next_token, row.p_values)
    baseline = table.baseline
    if baseline and baseline.next_token:  # Its other searches have the same figures.
        next_token[baseline.name] = _GridRow(baseline.next_token, baseline.p_values)
    text = {row.label: _GridRow(row.text, row.p_values) for row in table.rows}

    parts = {"Next token": next_token, table.words.written: text}
    return {title: _build_grid(rows) for title, rows in parts.items() if rows}


def explain_statistics(table: Table) -> str:
    """Say what the ranges and p-values in the cells are."""
    text = "Ranges are 95% intervals."
    if table.baseline:
        text += f" p is from a paired permutation test against {table.baseline.label}."
    return text


def _build_grid(rows: dict[str, _GridRow]) -> Grid:
    """Make a grid with every figure that any row has, in the order of the fullest row."""
    fullest_first = sorted(rows.values(), key=lambda row: len(row.figures), reverse=True)
    columns: list[str] = []
    for row in fullest_first:
        columns += [name for name in row.figures if name not in columns]

    grid = [["", *columns]]
    for label, row in rows.items():
        cells = [_format_cell(name, row) for name in columns]
        grid.append([label, *cells])
    return grid


def _format_cell(column: str, row: _GridRow) -> str:
    estimate = row.figures.get(column)
    if estimate is None:
        return ""
    lines = _format_estimate(estimate, _decimals_of(column))
    p_value = row.p_values.get(column)
    if p_value is not None:
        lines.append(f"p<{_SMALLEST_P}" if p_value < _SMALLEST_P else f"p={p_value:.3f}")
    return "\n".join(lines)


def _format_estimate(estimate: Estimate, decimals: int) -> list[str]:
    lines = [f"{estimate.value:.{decimals}f}"]
    if estimate.interval:
        low, high = estimate.interval
        lines.append(f"{low:.{decimals}f}-{high:.{decimals}f}")
    return lines


def _decimals_of(column: str) -> int:
    if "uniq" in column:
        return 0
    if column == "length":
        return 1
    if "ppl" in column:
        return 2
    return 3


def format_table(table: Table, show: int | None, with_tests: bool) -> str:
    """Lay out `show` evenly spaced prefixes with their continuations, and then the figures."""
    parts = []
    if show:
        parts += [
            _format_example(table, number) for number in evenly_spaced(len(table.prefixes), show)
        ]

    for title, grid in build_grids(table).items():
        heading, *rows = grid
        heading[0] = title
        if not with_tests:
            rows = [_first_lines(cells) for cells in rows]
        parts.append(format_grid([heading, *rows]))

    ending = table.signature
    if with_tests:
        ending = textwrap.fill(explain_statistics(table), WIDTH) + "\n" + ending
    return "\n\n".join([*parts, ending])


def _first_lines(cells: list[str]) -> list[str]:
    return [cell.partition("\n")[0] for cell in cells]


def _format_example(table: Table, number: int) -> str:
    paragraphs = [_format_paragraph(f"{table.words.given} {number}", table.prefixes[number])]
    for row in table.rows:
        continuation = table.text(row.continuations[number])
        paragraphs.append(_format_paragraph(row.label, continuation))
    return "\n".join(paragraphs)


def _format_paragraph(title: str, text: str) -> str:
    wrapped = textwrap.fill(one_line(text), WIDTH - len(_INDENT))
    return f"{title}:\n" + textwrap.indent(wrapped, _INDENT)


@dataclass
class RowRecord:
    """All that is stored of a `Row`."""

    model: str
    search: str | None
    """None for the human text, and for text that was made elsewhere."""
    figures: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    p_values: dict[str, float]
    continuations: list[str]
    loop_starts: list[int | None]

    @classmethod
    def from_row(cls, row: Row, table: Table) -> "RowRecord":
        estimates = row.next_token | row.text
        texts = [table.text(tokens) for tokens in row.continuations]
        return cls(
            model=row.model,
            search=row.search,
            figures={name: one.value for name, one in estimates.items()},
            intervals={name: one.interval for name, one in estimates.items() if one.interval},
            p_values=row.p_values,
            continuations=texts,
            loop_starts=[loop_start(text) for text in texts],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "search": self.search,
            **self.figures,
            "intervals": self.intervals,
            "p-values": self.p_values,
            "continuations": self.continuations,
            "loop-starts": self.loop_starts,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RowRecord":
        figures = {name: value for name, value in stored.items() if isinstance(value, int | float)}
        return cls(
            model=stored["model"],
            search=stored["search"],
            figures=figures,
            intervals={name: (low, high) for name, (low, high) in stored["intervals"].items()},
            p_values=stored["p-values"],
            continuations=stored["continuations"],
            loop_starts=stored["loop-starts"],
        )


@dataclass
class TableRecord:
    """All that is stored of a `Table`: its figures and texts, without tokens or a model."""

    signature: str
    rows: list[RowRecord]
    prefixes: list[str]

    @classmethod
    def from_table(cls, table: Table) -> "TableRecord":
        rows = [RowRecord.from_row(row, table) for row in table.rows]
        return cls(table.signature, rows, table.prefixes)

    def to_json(self) -> dict[str, Any]:
        rows = [row.to_json() for row in self.rows]
        return {"signature": self.signature, "rows": rows, "prefixes": self.prefixes}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TableRecord":
        rows = [RowRecord.from_json(row) for row in stored["rows"]]
        return cls(stored["signature"], rows, stored["prefixes"])
