"""`fairseq-ext distill`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.data.decoded import FORMATS
from fairseq_ext.nat.commands.distill import DistillSettings, distill_folder


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder(parser)
    origin = parser.add_mutually_exclusive_group(required=True)
    origin.add_argument(
        "--teacher",
        type=Path,
        action="append",
        default=[],
        metavar="T.pt",
        help="a stock Transformer; repeat the flag for an ensemble",
    )
    origin.add_argument(
        "--from",
        dest="decoded",
        type=Path,
        metavar="FILE",
        help="one translation a line, or the output of fairseq-generate in any order",
    )
    parser.add_argument(
        "--extra-from",
        type=Path,
        metavar="FILE",
        help="as --from, for the text of `prepare --extra`",
    )
    parser.add_argument(
        "--format",
        choices=FORMATS,
        default=DistillSettings.format,
        help="what the translations in --from are",
    )
    options.add_trust_order(parser)
    options.add_screening(parser)
    options.add_teacher_dict(parser)
    parser.add_argument("--beam", type=options.positive, default=1, help="default: 1, greedy")
    parser.add_argument(
        "--lenpen",
        type=float,
        default=DistillSettings.lenpen,
        metavar="R",
        help="exponent of the length in the beam's scores; above 1, longer output "
        "wins more often (1)",
    )
    options.add_ctranslate2(parser)
    options.add_max_tokens(parser, DistillSettings.max_tokens)
    options.add_shards(parser)
    options.add_placement(parser)


def run(args: Namespace) -> None:
    distill_folder(options.read_settings(DistillSettings, args))
