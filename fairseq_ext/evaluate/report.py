"""The degeneration table as one self-contained HTML page."""

import base64
import io
from importlib.resources import files
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_ext.estimates import evenly_spaced
from fairseq_ext.evaluate.formats import build_grids, explain_statistics
from fairseq_ext.evaluate.table import Table, Texts
from fairseq_ext.extras import require
from fairseq_ext.ops import repeat_mask
from fairseq_ext.repeats.loops import loop_start
from fairseq_ext.repeats.offsets import DecodedText

_EXAMPLES = 20
_HUMAN_STYLE = {"color": "black", "linestyle": "--", "zorder": 3}


class _Stretch(NamedTuple):
    kind: str
    """`new`, a `repeat` of a 4-gram, or the start of a `loop`, which has no text."""
    text: str


class _Example(NamedTuple):
    prefix: str
    sides: list[tuple[str, list[_Stretch]]]
    """Each row's label and continuation."""


class Report:
    """Renders a table as a page.

    It finds its libraries at once, so that a missing one does not waste an evaluation.
    """

    def __init__(self) -> None:
        self._figure_class = require("matplotlib.figure", "report").Figure
        source = files(__package__).joinpath("report.html").read_text("utf-8")
        self._template = require("jinja2", "report").Template(source, autoescape=True)

    def render(self, table: Table) -> str:
        examples = []
        for index in evenly_spaced(len(table.prefixes), _EXAMPLES):
            sides = []
            for row in table.rows:
                sides.append((row.label, _mark_repeats(table, row.continuations[index])))
            examples.append(_Example(table.prefixes[index], sides))
        return self._template.render(
            table=table,
            grids=build_grids(table),
            legend=explain_statistics(table),
            plot=self._plot_frequencies(table),
            examples=examples,
        )

    def _plot_frequencies(self, table: Table) -> str:
        """Plot each row's token frequencies by rank, and return the picture as base64 SVG."""
        figure = self._figure_class(figsize=(9, 4.5), layout="constrained")
        axes = figure.subplots()
        lines = []
        for row in table.rows:
            shares = _shares_by_rank(row.continuations)
            ranks = torch.arange(len(shares)) + 1
            style = _HUMAN_STYLE if row is table.human else {}
            lines += axes.loglog(ranks, shares, **style)
        axes.set(xlabel="rank of the token in that text", ylabel="share of the text")
        labels = [row.label for row in table.rows]
        for text in axes.legend(lines, labels).get_texts():
            text.set_parse_math(parse_math=False)

        image = io.BytesIO()
        fixed_ids = {"svg.hashsalt": "fixed"}  # Else the ids in the file are random.
        with require("matplotlib", "report").rc_context(fixed_ids):
            figure.savefig(image, format="svg", metadata={"Date": None})
        return base64.b64encode(image.getvalue()).decode()


def _shares_by_rank(texts: Texts) -> Tensor:
    """Find each distinct token's share of the texts, from the most frequent down: [tokens]."""
    tokens = torch.tensor(list(chain.from_iterable(texts)))
    _, counts = tokens.unique(return_counts=True)
    return counts.sort(descending=True).values / counts.sum()


def _mark_repeats(table: Table, tokens: list[int]) -> list[_Stretch]:
    """Write tokens as text, in stretches that show its repeats and where it starts to loop."""
    text = table.text(tokens)
    decoded = DecodedText(tokens, table.text)
    are_repeats = repeat_mask(torch.tensor([tokens], dtype=torch.long))[0].tolist()
    repeated_positions: set[int] = set()
    for index, is_repeat in enumerate(are_repeats):
        if is_repeat:
            start, end = decoded.span_of(index)
            repeated_positions.update(range(start, end))

    characters = []
    for position, character in enumerate(text):
        kind = "repeat" if position in repeated_positions else "new"
        characters.append(_Stretch(kind, character))
    loop_position = loop_start(text)
    if loop_position is not None:
        characters.insert(loop_position, _Stretch("loop", ""))

    stretches = []
    for kind, run in groupby(characters, key=lambda character: character.kind):
        stretches.append(_Stretch(kind, "".join(character.text for character in run)))
    return stretches
