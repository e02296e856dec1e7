"""`fairseq-ext export-hf`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.hf.conversion import export_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DATA", help="the folder that import-hf made")
    parser.add_argument("--path", type=Path, required=True, help="the checkpoint")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")


def run(args: Namespace) -> None:
    export_model(TextFolder(args.folder), args.path, args.out)
