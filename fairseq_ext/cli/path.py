"""`fairseq-ext path`."""

from argparse import ArgumentParser, Namespace
from os.path import abspath, dirname


def add_arguments(parser: ArgumentParser) -> None:
    """There are none."""


def run(args: Namespace) -> None:
    # Links stay unresolved: fairseq compares this path with the imported package's.
    print(dirname(dirname(abspath(__file__))))
