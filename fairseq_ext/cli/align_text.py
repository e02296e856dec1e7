"""`fairseq-ext align-text`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.align.aligners import Aligner
from fairseq_ext.align.corpus import Corpus, read_pairs
from fairseq_ext.align.links import format_links
from fairseq_ext.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pairs", type=Path, metavar="PAIRS", help="a file, or - for standard input")
    options.add_aligner(parser)


def run(args: Namespace) -> None:
    alignment = Aligner(args.aligner)(Corpus(read_pairs(args.pairs)))
    for pair in range(len(alignment)):
        print(format_links(alignment[pair]))
