"""Draw how one sentence is translated: fertilities, copies, output and NPD's candidates."""

from argparse import ArgumentParser, Namespace
from itertools import islice
from pathlib import Path

from tabulate import tabulate

from fairseq_ext.cli import options
from fairseq_ext.data.text import read_lines
from fairseq_ext.tasks.translator import explain


def add_arguments(parser: ArgumentParser) -> None:
    options.add_translator(parser)
    parser.add_argument("--text", help="the sentence (default: the first line of standard input)")


def run(args: Namespace) -> None:
    translator = options.translator(args)
    text = next(read_lines(Path("-")), "") if args.text is None else args.text
    pieces, found = explain(translator, text)
    output, rows = iter(found[0]["pieces"]), []
    for piece, fertility in zip([*pieces, "</s>"], found[0]["fertilities"].tolist(), strict=True):
        copies = "  ".join([piece] * fertility)
        rows.append((piece, fertility, copies, "  ".join(islice(output, fertility))))
    print(tabulate(rows, ("source", "fertility", "copies", "output"), disable_numparse=True))
    judge = "teacher" if getattr(args, "npd_samples", 0) else "student"
    ranked = [
        (f"{h['score']:.3f}", " ".join(map(str, h["fertilities"].tolist())), h["text"])
        for h in found
    ]
    print()
    print(
        tabulate(ranked, (f"{judge}'s score", "fertilities", "translation"), disable_numparse=True)
    )
