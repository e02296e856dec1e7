"""The quickstart's last screen: quickstart_summary.py TEXT LANGUAGE_RUN TRANSLATION_RUN."""

import json
import os
import shlex
import sys
import textwrap
from pathlib import Path

from tabulate import tabulate

from fairseq_ext import Translator, ops

WIDTH = 100
SHOWN_WORDS = 48
text, language, translation = map(Path, sys.argv[1:])


def show(label: str, words: str) -> None:
    print(textwrap.fill(words, WIDTH, initial_indent=f"  {label:<11}", subsequent_indent=" " * 13))


def table(rows: list[list[str]], *headings: str) -> None:
    layout = {"tablefmt": "plain", "disable_numparse": True, "colalign": ("left", "right", "right")}
    print("", textwrap.indent(tabulate(rows, ["", *headings], **layout), "  "), "", sep="\n")


found = json.loads((language / "results.json").read_bytes())
rows = dict(zip(("true text", "before", "cured"), found["rows"], strict=True))
repeats = [ops.seq_rep([one.split()], 4) for one in rows["before"]["continuations"]]
worst = repeats.index(max(repeats))
print("\nUNLIKELIHOOD TRAINING. This is the test prefix on which the model repeated itself most.\n")
show("prefix", " ".join(["...", *found["prefixes"][worst].split()[-12:]]))
for name in ("before", "cured"):
    show(name, " ".join([*rows[name]["continuations"][worst].split()[:SHOWN_WORDS], "..."]))
cells = [
    [name, f"{row['seq-rep-4']:.1%}", f"{row['ppl']:.2f}" if "ppl" in row else ""]
    for name, row in rows.items()
]
table(cells, "repeated 4-grams", "perplexity")

teacher, student, *_ = json.loads((translation / "results.json").read_bytes())["rows"]
sides = ((text / f"test.{lang}").read_text("utf-8").splitlines() for lang in ("en", "xx"))
pairs = list(zip(*sides, strict=True))[: len(teacher["translations"])]
source, reference = max(pairs, key=lambda pair: len(pair[0]))
print("ONE-PASS TRANSLATION. This is the longest test sentence, through the exported student.\n")
show("source", source)
show("reference", reference)
show("student", Translator(translation / "model").translate([source])[0])
cells = [
    [name, f"{row['bleu']:.1f}", f"{row['sentences_per_second']:,.0f}"]
    for name, row in (("teacher, word by word", teacher), ("student, in one pass", student))
]
table(cells, "BLEU", "sentences a second")

model, page = (os.path.relpath(x) for x in (translation / "model", language / "results.html"))
print(f"NEXT. Read more continuations in {page}, or run:\n")
if (activate := Path(sys.prefix, "bin", "activate")).exists() and "VIRTUAL_ENV" not in os.environ:
    print(f"  source {shlex.quote(os.path.relpath(activate))}")
print(f"  echo 'the old fox met the queen .' | fairseq-ext translate {shlex.quote(model)}\n")
print("This text is made up. For yours, read docs/chat.md, unlikelihood.md or translation.md.")
