"""Plot repetition against perplexity: plot_tradeoff.py TABLE.json IMAGE. It prints the figures too.

The table comes from `fairseq-ext evaluate-lm --json --judge MODEL` on an imported model.
"""

import json
import sys
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate

COLUMNS = ("ppl", "seq-rep-4", "word-seq-rep-4", "word-uniq-seq", "judge-ppl", "freq-jsd")
MARKERS = "os^vD<>PX*p"

Runs = dict[str, dict[str, float]]
"""Each run's figures, by its name. The human text has no perplexity."""


def print_figures(runs: Runs) -> None:
    cells = []
    for name, figures in runs.items():
        values = [figures.get(column) for column in COLUMNS]
        cells.append([name, *values])
    print(tabulate(cells, ["run", *COLUMNS], floatfmt=".4g"))


def plot_runs(runs: Runs, image: str) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for (name, figures), marker in zip(runs.items(), cycle(MARKERS)):
        if "ppl" in figures:
            axes.plot(figures["ppl"], figures["seq-rep-4"], marker, markersize=8, label=name)
        else:
            axes.axhline(figures["seq-rep-4"], color="black", linestyle="--", label="human text")
    axes.set(xlabel="perplexity", ylabel="seq-rep-4 of greedy continuations")
    figure.legend(loc="outside right upper")
    figure.savefig(image, dpi=100)


def main() -> None:
    table_file, image = sys.argv[1:]
    table = json.loads(Path(table_file).read_text("utf-8"))
    runs = {}
    for row in table["rows"]:
        save_dir = Path(row["model"]).parent.name  # The human text has none.
        runs[save_dir or row["model"]] = row
    print_figures(runs)
    print(table["signature"])
    plot_runs(runs, image)


if __name__ == "__main__":
    main()
