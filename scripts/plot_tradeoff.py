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

table = json.loads(Path(sys.argv[1]).read_text("utf-8"))
runs = {Path(row["model"]).parent.name or row["model"]: row for row in table["rows"]}
cells = [[name, *map(row.get, COLUMNS)] for name, row in runs.items()]
print(tabulate(cells, ["run", *COLUMNS], floatfmt=".4g"), table["signature"], sep="\n")

figure = Figure(figsize=(7, 4.5), layout="constrained")
axes = figure.subplots()
for (name, row), marker in zip(runs.items(), cycle("os^vD<>PX*p")):
    if "ppl" in row:
        axes.plot(row["ppl"], row["seq-rep-4"], marker, markersize=8, label=name)
    else:
        axes.axhline(row["seq-rep-4"], color="black", linestyle="--", label="human text")
axes.set(xlabel="perplexity", ylabel="seq-rep-4 of greedy continuations")
figure.legend(loc="outside right upper")
figure.savefig(sys.argv[2], dpi=100)
