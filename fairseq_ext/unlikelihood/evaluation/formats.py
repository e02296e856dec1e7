"""The degeneration table as text and as JSON."""

import textwrap
from typing import Any

from tabulate import tabulate

from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.estimates import Estimate, Figures, spread
from fairseq_ext.unlikelihood.evaluation.degeneration import Row, Table

Grid = list[list[str]]
"""A heading, then the rows."""


def label(row: Row) -> str:
    return f"{row.name}, {row.search}" if row.search else row.name


def grids(table: Table) -> dict[str, Grid]:
    """The two halves of the table, by title. A cell has its interval on a second line."""
    return {
        "Next token": _grid({row.name: row.next_token for row in table.rows}),
        "Continuations": _grid({label(row): row.text for row in table.rows}),
    }


def _grid(rows: dict[str, Figures]) -> Grid:
    columns = list(dict.fromkeys(name for figures in reversed(rows.values()) for name in figures))
    cells = ([name, *(_cell(c, figures.get(c)) for c in columns)] for name, figures in rows.items())
    return [["", *columns], *cells]


def _cell(name: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    digits = 0 if "uniq" in name else 2 if "ppl" in name else 3
    text = f"{estimate.value:.{digits}f}"
    if estimate.interval:
        text += "\n" + "-".join(f"{end:.{digits}f}" for end in estimate.interval)
    return text


def as_text(table: Table, folder: TextFolder, shown: int) -> str:
    """`shown` evenly spaced prefixes with their continuations, then the figures."""

    def paragraph(title: str, tokens: Any) -> str:
        text = folder.text(tokens.tolist()).replace("\n", " ¶ ").split()
        return f"{title}:\n" + textwrap.indent(textwrap.fill(" ".join(text), 96), "    ")

    parts = []
    for i in spread(len(table.prefixes), shown) if shown else ():
        texts = (paragraph(label(row), row.continuations[i]) for row in table.rows)
        parts.append("\n".join([paragraph(f"Prefix {i}", table.prefixes[i]), *texts]))
    for title, (heading, *rows) in grids(table).items():
        parts.append(tabulate(rows, [title, *heading[1:]], disable_numparse=True))
    return "\n\n".join([*parts, f"Ranges are 95% bootstrap intervals.\n{table.signature}"])


def as_json(table: Table, folder: TextFolder) -> dict[str, Any]:
    def entry(row: Row) -> dict[str, Any]:
        figures = row.next_token | row.text
        return {
            "model": row.model,
            "search": row.search,
            **{name: figure.value for name, figure in figures.items()},
            "intervals": {name: f.interval for name, f in figures.items() if f.interval},
            "continuations": [folder.text(tokens) for tokens in row.continuations.tolist()],
        }

    return {
        "signature": table.signature,
        "rows": [entry(row) for row in table.rows],
        "prefixes": [folder.text(tokens) for tokens in table.prefixes.tolist()],
    }
