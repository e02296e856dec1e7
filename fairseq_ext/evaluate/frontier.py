"""The picture of BLEU against speed, for one sentence at a time and for batches."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.staging import staged, writing
from fairseq_ext.files.text import one_line

_FORMATS = ("png", "svg", "pdf")
_MARKERS = "sovD^P<X>*"
_PANELS = {"alone": "one sentence at a time", "batched": "in batches"}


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
    """Checks its library and its file's name at once, so that neither wastes an evaluation."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._format = path.suffix.removeprefix(".").lower()
        if self._format not in _FORMATS:
            raise InputError(f"--plot {path} must end in .png, .svg or .pdf")
        if path.is_dir():
            raise InputError(f"--plot {path} is a folder; give the name of a file")
        self._figure = require("matplotlib.figure", "report").Figure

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
            figure = self._draw(curves)
            with writing(self._path):
                # The legend lies below the axes, and the picture grows to hold it.
                figure.savefig(draft, format=self._format, dpi=100, bbox_inches="tight")

    def _draw(self, curves: Curves) -> Any:
        figure = self._figure(figsize=(9, 4), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (speed, title) in zip(panels, _PANELS.items(), strict=True):
            markers = _draw_panel(axes, curves, speed)
            axes.set(title=title, xlabel="sentences a second")
        panels[0].set(ylabel="BLEU")
        labels = [one_line(point.label) for curve in curves for point in curve]
        legend = figure.legend(
            markers, labels, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, fontsize="small"
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        return figure


def _draw_panel(axes: Any, curves: Curves, speed: str) -> list[Any]:
    """Draw each curve in a colour of its own, against one field of `Point`. Return the markers."""
    markers = []
    for number, curve in enumerate(curves):
        colour = f"C{number}"
        places = [(getattr(point, speed), point.bleu) for point in curve]
        axes.plot(*zip(*sorted(places), strict=True), color=colour, alpha=0.3)
        # The colours start again after ten curves, which then start with another shape.
        shapes = _MARKERS[number // 10 :] + _MARKERS[: number // 10]
        for place, shape in zip(places, cycle(shapes)):
            markers += axes.plot(*place, shape, color=colour, markersize=8)
    axes.set_xscale("log", base=2)  # One fast row would push all others to the left edge.
    axes.xaxis.set_major_formatter("{x:g}")
    slowest, fastest = axes.get_xlim()
    axes.set_xlim(slowest / 1.5, fastest * 1.5)  # It then holds at least one tick.
    axes.grid(alpha=0.3)
    return markers
