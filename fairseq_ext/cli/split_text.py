"""`fairseq-ext split-text`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli.options import add_join_lines
from fairseq_ext.data.source_text import split_text
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import find_text
from fairseq_ext.tokenization.languages import CODE


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("text", type=Path, metavar="TEXT", help="sentences or paragraphs")
    parser.add_argument("-s", "--source-lang", required=True)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add_join_lines(parser)


def run(args: Namespace) -> None:
    if not CODE.fullmatch(args.source_lang):
        raise InputError("-s must hold only letters, digits, _ and inner hyphens")
    with new_folder(args.out) as draft:
        split_text(find_text(args.text), args.source_lang, draft, join_lines=args.join_lines)
