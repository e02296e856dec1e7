"""`fairseq-ext trim`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.nat.commands.trim import TrimSettings, trim_folder
from fairseq_ext.nat.teacher.trimming import TRIMMED_SIZE


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_folder(parser)
    add("--teacher", type=Path, required=True, metavar="T.pt", help="the one that has distilled it")
    options.add_teacher_dict(parser)
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, with model.pt in it")
    add(
        "--vocab-size",
        type=options.positive,
        default=TRIMMED_SIZE,
        metavar="N",
        help=f"the symbols to keep, unless the text itself has more ({TRIMMED_SIZE})",
    )
    options.add_tokenizer(parser)


def run(args: Namespace) -> None:
    trim_folder(options.read_settings(TrimSettings, args))
