"""Requests for structured text, with their right answers. The wording is model-written.

Such an answer repeats the same keys and markup around each record's values, and is right to do so.
"""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

Value = str | int
Record = dict[str, Value]

_CHANCE_OF_CLASSES = 0.6  # That the cells of HTML name their field.
_CHANCE_OF_NUMBERS = 0.5  # That a field other than the first holds numbers.
_NUMBER_BOUNDS = (10, 100, 5000)


class Records(NamedTuple):
    """Records that all have the same fields."""

    name: str
    """The name of the table, class or element."""
    rows: list[Record]

    @property
    def fields(self) -> list[str]:
        return list(self.rows[0])


class Exchange(NamedTuple):
    """A request and its right answer."""

    request: str
    answer: str


def _literal(value: Value, quote: str = '"') -> str:
    return f"{quote}{value}{quote}" if isinstance(value, str) else str(value)


def _join(separator: str, values: Iterable[Value]) -> str:
    return separator.join(str(value) for value in values)


def _write_json(data: Records, generator: random.Random) -> str:
    indent = generator.choice((0, 2, 2, 4))
    if indent == 0:  # One record a line.
        return "\n".join(json.dumps(row, ensure_ascii=False) for row in data.rows)
    document = generator.choice((data.rows, {data.name: data.rows}))
    return json.dumps(document, indent=indent, ensure_ascii=False)


def _write_markdown(data: Records, generator: random.Random) -> str:
    def line(cells: Iterable[Value]) -> str:
        return f"| {_join(' | ', cells)} |"

    dashes = generator.choice(("---", "------", ":--"))
    header = line(field.title() for field in data.fields)
    rule = line(dashes for _ in data.fields)
    body = [line(row.values()) for row in data.rows]
    return "\n".join([header, rule, *body])


def _write_sql(data: Records, generator: random.Random) -> str:
    def insert(row: Record) -> str:
        values = ", ".join(_literal(value, "'") for value in row.values())
        return f"INSERT INTO {data.name} ({', '.join(row)}) VALUES ({values});"

    def update(row: Record) -> str:
        equations = [f"{field} = " + _literal(value, "'") for field, value in row.items()]
        condition, *assignments = equations
        return f"UPDATE {data.name} SET {', '.join(assignments)} WHERE {condition};"

    statement = generator.choice((insert, insert, update))
    return "\n".join(statement(row) for row in data.rows)


def _write_html(data: Records, generator: random.Random) -> str:
    outer_tag, row_tag, cell_tag = generator.choice(
        (("table", "tr", "td"), ("ul", "li", "span"), ("section", "div", "p"))
    )
    before_cell = generator.choice(("", "\n    "))
    after_cells = "\n  " if before_cell else ""
    has_classes = generator.random() < _CHANCE_OF_CLASSES

    lines = [f"<{outer_tag}>"]
    for row in data.rows:
        cells = ""
        for field, value in row.items():
            attribute = f' class="{field}"' if has_classes else ""
            cells += f"{before_cell}<{cell_tag}{attribute}>{value}</{cell_tag}>"
        lines.append(f'  <{row_tag} class="{data.name}">{cells}{after_cells}</{row_tag}>')
    lines.append(f"</{outer_tag}>")
    return "\n".join(lines)


def _write_python(data: Records, generator: random.Random) -> str:
    def call(row: Record) -> str:
        arguments = ", ".join(f"{field}={_literal(value)}" for field, value in row.items())
        return f"{data.name}.append({data.name.title()}({arguments}))"

    def test(row: Record) -> str:
        first, *others = row
        code = f"def test_{row[first]}():\n"
        code += f"    found = {data.name}.get({row[first]!r})\n"
        for field in others:
            code += f"    assert found.{field} == {row[field]!r}\n"
        return code

    statement = generator.choice((call, test))
    return "\n".join(statement(row) for row in data.rows).rstrip()


def _write_yaml(data: Records, _: random.Random) -> str:
    lines = [f"{data.name}:"]
    for row in data.rows:
        pairs = [f"{field}: {value}" for field, value in row.items()]
        lines.append("  - " + "\n    ".join(pairs))
    return "\n".join(lines)


def _write_latex(data: Records, _: random.Random) -> str:
    columns = "|l" * len(data.fields) + "|"
    lines = [r"\begin{tabular}{" + columns + "}", r"\hline"]
    for row in data.rows:
        first, *others = row.values()
        bold = r"\textbf{" + str(first) + "}"
        lines.append(_join(" & ", [bold, *others]) + r" \\")
        lines.append(r"\hline")
    lines.append(r"\end{tabular}")
    return "\n".join(lines)


Writer = Callable[[Records, random.Random], str]
TRAINED: dict[str, Writer] = {
    "JSON": _write_json,
    "a Markdown table": _write_markdown,
    "SQL": _write_sql,
    "HTML": _write_html,
    "Python code": _write_python,
}
HELD_OUT: dict[str, Writer] = {"YAML": _write_yaml, "a LaTeX table": _write_latex}
"""Training never shows these, so they tell whether other kinds of structured text survive."""

_REQUESTS = (
    "Write this as {kind}:\n{data}",
    "{data}\n\nTurn the records above into {kind}.",
    "Give me {kind} for these {name}.\n{data}",
    "Convert to {kind}. {data}",
)


def random_records(words: Sequence[str], generator: random.Random) -> Records:
    """Make up three to five records. The first field names each, and up to two never vary."""
    name, *fields = generator.sample(words, generator.randint(4, 5))
    count = generator.randint(3, 5)
    constant_fields = generator.randint(0, 2)  # They are the last ones.

    rows: list[Record] = [{} for _ in range(count)]
    for place, field in enumerate(fields):
        values: Sequence[Value] = [word.title() for word in generator.sample(words, count)]
        if place > 0 and generator.random() < _CHANCE_OF_NUMBERS:
            bound = generator.choice(_NUMBER_BOUNDS)
            values = generator.sample(range(bound), count)
        if place >= len(fields) - constant_fields:
            values = [values[0]] * count
        for row, value in zip(rows, values, strict=True):
            row[field] = value
    return Records(name, rows)


def structured_task(kind: str, data: Records, generator: random.Random) -> Exchange:
    """Make a request that holds all the values, and its right answer in this kind of text."""
    listed_rows = "; ".join(_join(", ", row.values()) for row in data.rows)
    listed = f"{data.name} ({', '.join(data.fields)}): {listed_rows}."
    request = generator.choice(_REQUESTS).format(kind=kind, name=data.name, data=listed)
    write = (TRAINED | HELD_OUT)[kind]
    return Exchange(request, write(data, generator))
