"""Translate raw text from standard input, line for line."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.data.text import read_lines


def add_arguments(parser: ArgumentParser) -> None:
    options.add_translator(parser)
    options.add_max_tokens(parser, 2048)
    parser.add_argument(
        "--input", type=Path, default=Path("-"), metavar="FILE", help="plain or .gz"
    )
    parser.add_argument(
        "--buffer-size",
        type=options.positive,
        metavar="N",
        help="lines read ahead and sorted by length (2000, or 1 from a terminal)",
    )
    parser.add_argument(
        "--workers",
        type=options.positive,
        default=1,
        metavar="N",
        help="batches decoded at a time; on a CPU, give one a core and set OMP_NUM_THREADS=1",
    )


def run(args: Namespace) -> None:
    typed = str(args.input) == "-" and sys.stdin.isatty()
    size = args.buffer_size or (1 if typed else 2000)
    lines = options.translator(args).stream(
        read_lines(args.input), max_tokens=args.max_tokens, buffer_size=size, workers=args.workers
    )
    for number, line in enumerate(lines, 1):
        print(line, flush=number % size == 0)
