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
LABEL_WIDTH = 13
SHOWN_PREFIX_WORDS = 12
SHOWN_WORDS = 48


def print_labelled(label: str, text: str) -> None:
    first_indent = f"  {label}".ljust(LABEL_WIDTH)
    indent = " " * LABEL_WIDTH
    print(textwrap.fill(text, WIDTH, initial_indent=first_indent, subsequent_indent=indent))


def print_table(rows: list[list[str]], *headings: str) -> None:
    table = tabulate(
        rows,
        ["", *headings],
        tablefmt="plain",
        disable_numparse=True,
        colalign=("left", "right", "right"),
    )
    print("", textwrap.indent(table, "  "), "", sep="\n")


def summarise_unlikelihood(run: Path) -> None:
    results = json.loads((run / "results.json").read_bytes())
    rows = dict(zip(("true text", "before", "cured"), results["rows"], strict=True))
    repetition = [ops.seq_rep([text.split()], 4) for text in rows["before"]["continuations"]]
    worst = repetition.index(max(repetition))

    print()
    print("UNLIKELIHOOD TRAINING. This is the test prefix on which the model repeated itself most.")
    print()
    prefix_words = results["prefixes"][worst].split()
    print_labelled("prefix", " ".join(["...", *prefix_words[-SHOWN_PREFIX_WORDS:]]))
    for name in ("before", "cured"):
        words = rows[name]["continuations"][worst].split()
        print_labelled(name, " ".join([*words[:SHOWN_WORDS], "..."]))

    cells = []
    for name, row in rows.items():
        perplexity = f"{row['ppl']:.2f}" if "ppl" in row else ""
        cells.append([name, f"{row['seq-rep-4']:.1%}", perplexity])
    print_table(cells, "repeated 4-grams", "perplexity")


def summarise_translation(run: Path, text: Path) -> None:
    teacher, student, *_ = json.loads((run / "results.json").read_bytes())["rows"]
    sources = (text / "test.en").read_text("utf-8").splitlines()
    references = (text / "test.xx").read_text("utf-8").splitlines()
    scored_sources = sources[: len(teacher["translations"])]  # A smoke run takes only the first.
    source = max(scored_sources, key=len)
    reference = references[sources.index(source)]
    (translation,) = Translator(run / "model").translate([source])

    print("ONE-PASS TRANSLATION. This is the longest test sentence, through the exported student.")
    print()
    print_labelled("source", source)
    print_labelled("reference", reference)
    print_labelled("student", translation)

    cells = []
    for name, row in (("teacher, word by word", teacher), ("student, in one pass", student)):
        cells.append([name, f"{row['bleu']:.1f}", f"{row['sentences_per_second']:,.0f}"])
    print_table(cells, "BLEU", "sentences a second")


def print_next_steps(language_run: Path, translation_run: Path) -> None:
    page = os.path.relpath(language_run / "results.html")
    model = os.path.relpath(translation_run / "model")
    activate = Path(sys.prefix, "bin", "activate")
    print(f"NEXT. Read more continuations in {page}, or run:\n")
    if activate.exists() and "VIRTUAL_ENV" not in os.environ:
        print(f"  source {shlex.quote(os.path.relpath(activate))}")
    print(f"  echo 'the old fox met the queen .' | fairseq-ext translate {shlex.quote(model)}\n")
    print("This text is made up. For yours, read docs/chat.md, unlikelihood.md or translation.md.")


def main() -> None:
    text, language_run, translation_run = (Path(word) for word in sys.argv[1:])
    summarise_unlikelihood(language_run)
    summarise_translation(translation_run, text)
    print_next_steps(language_run, translation_run)


if __name__ == "__main__":
    main()
