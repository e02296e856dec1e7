"""The degeneration table as one self-contained HTML page."""

import base64
import io
from importlib.resources import files
from itertools import groupby

import torch
from torch import Tensor

from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.estimates import spread
from fairseq_ext.extras import require
from fairseq_ext.ops import repeat_mask
from fairseq_ext.unlikelihood.evaluation.degeneration import Table
from fairseq_ext.unlikelihood.evaluation.formats import grids, label

_EXAMPLES = 20


class Report:
    """Finds its libraries at once, so that a missing one does not waste an evaluation."""

    def __init__(self, folder: TextFolder) -> None:
        self._folder = folder
        self._figure = require("matplotlib.figure", "report").Figure
        source = files(__package__).joinpath("report.html").read_text("utf-8")
        self._template = require("jinja2", "report").Template(source, autoescape=True)

    def render(self, table: Table) -> str:
        examples = [
            (
                self._folder.text(table.prefixes[i].tolist()),
                [(label(row), self._stretches(row.continuations[i])) for row in table.rows],
            )
            for i in spread(len(table.prefixes), _EXAMPLES)
        ]
        return self._template.render(
            signature=table.signature, grids=grids(table), plot=self._plot(table), examples=examples
        )

    def _stretches(self, tokens: Tensor) -> list[tuple[bool, str]]:
        """The text in pieces, each with whether it belongs to a repeated 4-gram."""
        marked = zip(repeat_mask(tokens[None])[0].tolist(), tokens.tolist(), strict=True)
        return [
            (repeated, self._folder.text([token for _, token in run]))
            for repeated, run in groupby(marked, lambda pair: pair[0])
        ]

    def _plot(self, table: Table) -> str:
        """Each text's token frequencies by rank, as base64 SVG."""
        figure = self._figure(figsize=(9, 4.5), layout="constrained")
        axes = figure.subplots()
        lines = []
        for row in table.rows:
            counts = row.continuations.unique(return_counts=True)[1].sort(descending=True).values
            style = {} if row.search else {"color": "black", "linestyle": "--", "zorder": 3}
            lines += axes.loglog(torch.arange(len(counts)) + 1, counts / counts.sum(), **style)
        axes.set(xlabel="rank of the token in that text", ylabel="share of the text")
        for text in axes.legend(lines, [label(row) for row in table.rows]).get_texts():
            text.set_parse_math(False)
        image = io.BytesIO()
        with require("matplotlib", "report").rc_context(
            {"svg.hashsalt": "fixed"}
        ):  # Else the ids are random.
            figure.savefig(image, format="svg", metadata={"Date": None})
        return base64.b64encode(image.getvalue()).decode()
