"""`fairseq-ext model-flags`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.checkpoints.flags import model_flags
from fairseq_ext.checkpoints.reading import Checkpoint


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="CHECKPOINT")


def run(args: Namespace) -> None:
    print(*model_flags(Checkpoint(args.path)))
