"""`fairseq-ext translate-hf`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.nat.commands.translate_hf import TranslateHfSettings, translate_splits


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument(
        "folder",
        type=Path,
        metavar="DIR",
        help="has train.SOURCE, valid.SOURCE or test.SOURCE, and gets their translations",
    )
    options.add_languages(parser)
    options.add_prefix(parser)
    parser.add_argument("--beam", type=options.positive, default=4, help="default: 4")
    options.add_screening(parser)
    options.add_max_tokens(parser, TranslateHfSettings.max_tokens)
    options.add_shards(parser)
    options.add_placement(parser)


def run(args: Namespace) -> None:
    translate_splits(options.read_settings(TranslateHfSettings, args))
