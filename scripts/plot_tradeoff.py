"""Plot repetition against perplexity: plot_tradeoff.py TABLE.json IMAGE. It prints the figures too.

The table comes from `fairseq-ext evaluate-lm --json --judge MODEL` on an imported model.
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate

COLUMNS = ("ppl", "seq-rep-4", "word-seq-rep-4", "word-uniq-seq", "judge-ppl", "freq-jsd")

table = json.loads(Path(sys.argv[1]).read_text("utf-8"))
runs = {Path(row["model"]).parent.name or row["model"]: row for row in table["rows"]}
cells = [[name, *map(row.get, COLUMNS)] for name, row in runs.items()]
print(tabulate(cells, ["run", *COLUMNS], floatfmt=".4g"), table["signature"], sep="\n")

figure = Figure(figsize=(7, 4.5), layout="constrained")
axes = figure.subplots()
for name, row in runs.items():
    if "ppl" in row:
        point = row["ppl"], row["seq-rep-4"]
        axes.plot(*point, "o", color="C0")
        axes.annotate(name, point, xytext=(5, 3), textcoords="offset points", fontsize=9)
    else:
        axes.axhline(row["seq-rep-4"], color="black", linestyle="--", label="human text")
axes.set(xlabel="perplexity", ylabel="seq-rep-4 of greedy continuations")
axes.margins(x=0.15)
axes.legend()
figure.savefig(sys.argv[2], dpi=100)
