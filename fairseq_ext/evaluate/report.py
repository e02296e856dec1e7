"""The degeneration table as one self-contained HTML page."""

import base64
import io
from importlib.resources import files
from itertools import compress, groupby
from operator import itemgetter

import torch

from fairseq_ext.estimates import spread
from fairseq_ext.evaluate.formats import grids, legend
from fairseq_ext.evaluate.table import Table
from fairseq_ext.extras import require
from fairseq_ext.ops import repeat_mask
from fairseq_ext.repeats.loops import loop_start
from fairseq_ext.repeats.offsets import DecodedText

_EXAMPLES = 20


class Report:
    """Finds its libraries at once, so that a missing one does not waste an evaluation."""

    def __init__(self) -> None:
        self._figure = require("matplotlib.figure", "report").Figure
        source = files(__package__).joinpath("report.html").read_text("utf-8")
        self._template = require("jinja2", "report").Template(source, autoescape=True)

    def render(self, table: Table) -> str:
        examples = [
            (
                table.prefixes[i],
                [(r.label, _stretches(table, r.continuations[i])) for r in table.rows],
            )
            for i in spread(len(table.prefixes), _EXAMPLES)
        ]
        return self._template.render(
            table=table,
            grids=grids(table),
            legend=legend(table),
            plot=self._plot(table),
            examples=examples,
        )

    def _plot(self, table: Table) -> str:
        """Each text's token frequencies by rank, as base64 SVG."""
        figure = self._figure(figsize=(9, 4.5), layout="constrained")
        axes = figure.subplots()
        lines = []
        for row in table.rows:
            tokens = torch.tensor([token for text in row.continuations for token in text])
            counts = tokens.unique(return_counts=True)[1].sort(descending=True).values
            style = {"color": "black", "linestyle": "--", "zorder": 3} if row is table.human else {}
            lines += axes.loglog(torch.arange(len(counts)) + 1, counts / counts.sum(), **style)
        axes.set(xlabel="rank of the token in that text", ylabel="share of the text")
        for text in axes.legend(lines, [row.label for row in table.rows]).get_texts():
            text.set_parse_math(False)
        image = io.BytesIO()
        with require("matplotlib", "report").rc_context(
            {"svg.hashsalt": "fixed"}
        ):  # Else the ids are random.
            figure.savefig(image, format="svg", metadata={"Date": None})
        return base64.b64encode(image.getvalue()).decode()


def _stretches(table: Table, tokens: list[int]) -> list[tuple[str, str]]:
    """The text in pieces: each is `new`, a `repeat` of a 4-gram, or the empty start of a `loop`."""
    whole = table.text(tokens)
    decoded = DecodedText(tokens, table.text)
    repeated = repeat_mask(torch.tensor([tokens], dtype=torch.long))[0].tolist()
    kinds = ["new"] * len(whole)
    for token in compress(range(len(tokens)), repeated):
        characters = slice(*decoded.span_of(token))
        kinds[characters] = ["repeat"] * len(kinds[characters])
    marked = list(zip(kinds, whole, strict=True))
    if (start := loop_start(whole)) is not None:
        marked.insert(start, ("loop", ""))
    return [(kind, "".join(c for _, c in run)) for kind, run in groupby(marked, itemgetter(0))]
