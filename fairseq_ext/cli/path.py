"""`fairseq-ext path`."""

from argparse import ArgumentParser, Namespace
from os.path import abspath, dirname


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing: the command has no arguments."""


def run(args: Namespace) -> None:
    # Links stay unresolved: fairseq compares this path with the imported package's.
    cli_folder = dirname(abspath(__file__))
    print(dirname(cli_folder))
