"""`fairseq-ext align`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.align.aligners import Aligner
from fairseq_ext.align.folder import align_folder
from fairseq_ext.cli import options
from fairseq_ext.cli.screening import add_trust_order
from fairseq_ext.data.folder import TARGET_CHOICES


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder(parser)
    options.add_aligner(parser)
    parser.add_argument(
        "--targets",
        choices=TARGET_CHOICES,
        default="auto",
        help="the training targets to align; auto prefers the distilled ones",
    )
    parser.add_argument(
        "--from",
        dest="links",
        type=Path,
        metavar="LINKS",
        help="source-target links on subwords, one line for each training pair",
    )
    add_trust_order(parser)


def run(args: Namespace) -> None:
    folder = options.folder(args)
    align_folder(folder, Aligner(args.aligner), args.targets, args.links, args.trust_order)
