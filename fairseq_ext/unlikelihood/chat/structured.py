"""Requests for structured text, with their right answers. The wording is model-written.

Such an answer repeats a *frame* around each record's values, and is right to do so.
"""

import json
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

Record = dict[str, str | int]


class Records(NamedTuple):
    name: str
    """Of the table, class or element."""
    rows: list[Record]


def _literal(value: str | int, quote: str = '"') -> str:
    return f"{quote}{value}{quote}" if isinstance(value, str) else str(value)


def _json(data: Records, generator: random.Random) -> str:
    if indent := generator.choice((0, 2, 2, 4)):
        whole = generator.choice((data.rows, {data.name: data.rows}))
        return json.dumps(whole, indent=indent, ensure_ascii=False)
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in data.rows)


def _table(data: Records, generator: random.Random) -> str:
    rule = [generator.choice(("---", "------", ":--"))] * len(data.rows[0])
    lines = [[key.title() for key in data.rows[0]], rule, *(row.values() for row in data.rows)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _sql(data: Records, generator: random.Random) -> str:
    def insert(row: Record) -> str:
        values = ", ".join(_literal(value, "'") for value in row.values())
        return f"INSERT INTO {data.name} ({', '.join(row)}) VALUES ({values});"

    def update(row: Record) -> str:
        first, *rest = (f"{key} = " + _literal(value, "'") for key, value in row.items())
        return f"UPDATE {data.name} SET {', '.join(rest)} WHERE {first};"

    return "\n".join(map(generator.choice((insert, insert, update)), data.rows))


def _html(data: Records, generator: random.Random) -> str:
    whole, outer, inner = generator.choice(
        (("table", "tr", "td"), ("ul", "li", "span"), ("section", "div", "p"))
    )
    space = generator.choice(("", "\n    "))
    has_classes = generator.random() < 0.6

    def element(row: Record) -> str:
        classes = {key: f' class="{key}"' * has_classes for key in row}
        cells = (f"{space}<{inner}{classes[key]}>{row[key]}</{inner}>" for key in row)
        return f'  <{outer} class="{data.name}">{"".join(cells)}{space[:3]}</{outer}>\n'

    return f"<{whole}>\n{''.join(map(element, data.rows))}</{whole}>"


def _python(data: Records, generator: random.Random) -> str:
    def call(row: Record) -> str:
        arguments = ", ".join(f"{key}={_literal(value)}" for key, value in row.items())
        return f"{data.name}.append({data.name.title()}({arguments}))"

    def check(row: Record) -> str:
        first, *rest = row
        lines = [f"def test_{row[first]}():", f"    found = {data.name}.get({row[first]!r})"]
        return "\n".join([*lines, *(f"    assert found.{key} == {row[key]!r}" for key in rest), ""])

    return "\n".join(map(generator.choice((call, check)), data.rows)).rstrip()


def _yaml(data: Records, _: random.Random) -> str:
    items = ("\n    ".join(f"{key}: {value}" for key, value in row.items()) for row in data.rows)
    return f"{data.name}:" + "".join(f"\n  - {item}" for item in items)


def _latex(data: Records, _: random.Random) -> str:
    def line(row: Record) -> str:
        first, *rest = row.values()
        return " & ".join([rf"\textbf{{{first}}}", *map(str, rest)]) + " \\\\\n\\hline\n"

    columns = "|l" * len(data.rows[0])
    body = "".join(map(line, data.rows))
    return f"\\begin{{tabular}}{{{columns}|}}\n\\hline\n{body}\\end{{tabular}}"


Writer = Callable[[Records, random.Random], str]
TRAINED: dict[str, Writer] = {
    "JSON": _json,
    "a Markdown table": _table,
    "SQL": _sql,
    "HTML": _html,
    "Python code": _python,
}
HELD_OUT: dict[str, Writer] = {"YAML": _yaml, "a LaTeX table": _latex}
"""Training never shows these, so they tell whether other kinds of structured text survive."""

_REQUESTS = (
    "Write this as {kind}:\n{data}",
    "{data}\n\nTurn the records above into {kind}.",
    "Give me {kind} for these {name}.\n{data}",
    "Convert to {kind}. {data}",
)


def random_records(words: Sequence[str], generator: random.Random) -> Records:
    """Three to five records. The first field names each, and up to two fields never vary."""
    name, *keys = generator.sample(words, generator.randint(4, 5))
    count = generator.randint(3, 5)
    shared = generator.randint(0, 2)

    def column(place: int) -> Sequence[str | int]:
        values: Sequence[str | int] = [word.title() for word in generator.sample(words, count)]
        if place and generator.random() < 0.5:
            values = generator.sample(range(generator.choice((10, 100, 5000))), count)
        return [values[0]] * count if place >= len(keys) - shared else values

    columns = [column(place) for place in range(len(keys))]
    return Records(name, [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)])


def structured_task(kind: str, data: Records, generator: random.Random) -> tuple[str, str]:
    """A request that holds all the values, and its right answer."""
    lines = (", ".join(map(str, row.values())) for row in data.rows)
    listed = f"{data.name} ({', '.join(data.rows[0])}): {'; '.join(lines)}."
    request = generator.choice(_REQUESTS).format(kind=kind, name=data.name, data=listed)
    return request, (TRAINED | HELD_OUT)[kind](data, generator)
