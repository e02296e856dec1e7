"""Print the fairseq-train flags that rebuild a checkpoint's model, for fine-tuning it."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.models.checkpoint import Checkpoint
from fairseq_ext.models.flags import model_flags


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="CHECKPOINT")


def run(args: Namespace) -> None:
    print(*model_flags(Checkpoint(args.path)))
