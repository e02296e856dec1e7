"""`fairseq-ext split-text`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.data.commands import SplitTextSettings, split_into_folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("text", type=Path, metavar="TEXT", help="sentences or paragraphs")
    parser.add_argument("-s", "--source-lang", required=True)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    options.add_join_lines(parser)


def run(args: Namespace) -> None:
    split_into_folder(options.read_settings(SplitTextSettings, args))
