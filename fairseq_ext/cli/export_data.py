"""`fairseq-ext export-data`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.data.distilled_corpus import write_distilled_corpus


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DATA", help="a new folder")


def run(args: Namespace) -> None:
    write_distilled_corpus(options.folder(args), args.out)
