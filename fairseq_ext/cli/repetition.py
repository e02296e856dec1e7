"""`fairseq-ext repetition`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import read_lines
from fairseq_ext.ops.repetition import ORDERS, seq_rep, uniq_seq


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="one text a line; - reads stdin")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    texts = [line.split() for line in read_lines(args.file)]
    if not any(texts):
        raise InputError(f"{args.file} holds no text")
    shares = {f"seq-rep-{n}": seq_rep(texts, n) for n in ORDERS}
    if args.json:
        print(json.dumps({**shares, "uniq-seq": uniq_seq(texts)}))
        return
    for name, share in shares.items():
        print(name, "n/a" if share is None else f"{share:.4f}", sep="\t")
    print("uniq-seq", uniq_seq(texts), sep="\t")
