"""The picture of BLEU against speed, for one sentence at a time and for batches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.display import one_line
from fairseq_ext.files.staging import explain_write_errors, staged

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_FORMATS = ("png", "svg", "pdf")
_MARKERS = "sovD^P<X>*"
_COLOURS = 10  # matplotlib starts its colours again after so many.
_MARGIN = 1.5  # With this factor on either side, a panel holds at least one tick.


class Point(NamedTuple):
    label: str
    bleu: float
    alone: float
    """Sentences a second, when each comes alone."""
    batched: float
    """Sentences a second, in batches."""


Curves = list[list[Point]]
"""For each model, a point for each way to decode it."""


class Frontier:
    """Draws curves into a file.

    It checks its library and the file's name at once, so that neither wastes an evaluation.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._format = path.suffix.removeprefix(".").lower()
        if self._format not in _FORMATS:
            raise InputError(f"--plot {path} must end in .png, .svg or .pdf")
        if path.is_dir():
            raise InputError(f"--plot {path} is a folder; give the name of a file")
        self._figure_class = require("matplotlib.figure", "report").Figure

    @contextmanager
    def drawing(self) -> Iterator[Curves]:
        """Open the file and yield a list of curves, which is drawn if the block succeeds."""
        curves: Curves = []
        with ExitStack() as stack:
            try:
                draft = stack.enter_context(staged(self._path.resolve()))
                draft.touch()
            except OSError as error:
                raise InputError(f"cannot write --plot {self._path}: {error.strerror}") from None
            yield curves
            figure = self._draw_figure(curves)
            with explain_write_errors(self._path):
                # The legend lies below the axes, and the picture grows to hold it.
                figure.savefig(draft, format=self._format, dpi=100, bbox_inches="tight")

    def _draw_figure(self, curves: Curves) -> "Figure":
        figure = self._figure_class(figsize=(9, 4), layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True)
        _draw_panel(left, "one sentence at a time", curves, lambda point: point.alone)
        markers = _draw_panel(right, "in batches", curves, lambda point: point.batched)
        left.set(ylabel="BLEU")

        labels = []
        for curve in curves:
            labels += [one_line(point.label) for point in curve]
        legend = figure.legend(
            markers, labels, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, fontsize="small"
        )
        for text in legend.get_texts():
            text.set_parse_math(parse_math=False)
        return figure


def _draw_panel(
    axes: "Axes", title: str, curves: Curves, speed_of: Callable[[Point], float]
) -> list["Line2D"]:
    """Draw BLEU against one speed, with a colour for each curve, and return the points' markers."""
    markers = []
    for number, curve in enumerate(curves):
        colour = f"C{number}"
        by_speed = sorted(curve, key=lambda point: (speed_of(point), point.bleu))
        speeds = [speed_of(point) for point in by_speed]
        bleus = [point.bleu for point in by_speed]
        axes.plot(speeds, bleus, color=colour, alpha=0.3)
        first_shape = number // _COLOURS  # Curves of one colour start with different shapes.
        for index, point in enumerate(curve):
            shape = _MARKERS[(first_shape + index) % len(_MARKERS)]
            markers += axes.plot(speed_of(point), point.bleu, shape, color=colour, markersize=8)

    axes.set_xscale("log", base=2)  # One fast row would push all others to the left edge.
    axes.xaxis.set_major_formatter("{x:g}")
    slowest, fastest = axes.get_xlim()
    axes.set_xlim(slowest / _MARGIN, fastest * _MARGIN)
    axes.grid(alpha=0.3)
    axes.set(title=title, xlabel="sentences a second")
    return markers
