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
    aligner = Aligner(args.aligner)
    corpus = Corpus(read_pairs(args.pairs))
    alignment = aligner.align(corpus)
    for pair in range(len(alignment)):
        print(format_links(alignment[pair]))
