"""`fairseq-ext align`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.align.commands import AlignSettings, add_fertilities
from fairseq_ext.cli import options
from fairseq_ext.data.folder import TARGET_CHOICES


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder(parser)
    options.add_aligner(parser)
    parser.add_argument(
        "--targets",
        choices=TARGET_CHOICES,
        default=AlignSettings.targets,
        help="the training targets to align; auto prefers the distilled ones",
    )
    parser.add_argument(
        "--from",
        dest="links",
        type=Path,
        metavar="LINKS",
        help="source-target links on subwords, one line for each training pair",
    )
    options.add_trust_order(parser)


def run(args: Namespace) -> None:
    add_fertilities(options.read_settings(AlignSettings, args))
