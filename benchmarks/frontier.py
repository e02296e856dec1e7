"""BLEU against speed, from the table of `translation.py`. Each system has its fastest setting."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

SYSTEMS = {
    "CTranslate2, beam": ("teacher, beam 4, CTranslate2", "s", "black"),
    "CTranslate2, greedy": ("teacher, greedy, CTranslate2", "o", "black"),
    "shallow student, beam": ("one decoder layer, beam 4, CTranslate2", "s", "tab:orange"),
    "shallow student, greedy": ("one decoder layer, greedy, CTranslate2", "o", "tab:orange"),
    "NPD 10,": ("our student, NPD 10", "s", "tab:blue"),
    "one pass": ("our student, one pass", "o", "tab:blue"),
    "fast student, ONNX": ("our fast student, guided", "o", "tab:green"),
    "fast student, unguided": ("our fast student, unguided", "v", "tab:green"),
    "fast student, verified": ("our fast student, verified", "D", "tab:green"),
}
"""By the start of their rows' names: the label, the marker and the colour."""
SPEEDS = {
    "one sentence at a time": lambda row: 1000 / row["ms, one sentence"],
    "in batches": lambda row: row["sentences/s, batches"],
}


def plot_frontier(table: list[dict[str, Any]], image: Path) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    for axes, (title, speed) in zip(
        figure.subplots(1, 2, sharey=True), SPEEDS.items(), strict=True
    ):
        for start, (label, marker, color) in SYSTEMS.items():
            if rows := [row for row in table if row["engine"].startswith(start)]:
                best = max(rows, key=speed)
                axes.plot(speed(best), best["BLEU"], marker, color=color, markersize=9, label=label)
        axes.set(title=title, xlabel="sentences a second", xlim=(0, 1.05 * axes.get_xlim()[1]))
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="BLEU")
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, fontsize="small")
    figure.savefig(image, dpi=100)
