"""`fairseq-ext distill`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.data.decoded import FORMATS, read_decoded
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import digest_files
from fairseq_ext.nat.distillation import Shard, distill
from fairseq_ext.nat.teacher_loading import load_teacher


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder(parser)
    origin = parser.add_mutually_exclusive_group(required=True)
    origin.add_argument("--teacher", type=Path, metavar="T.pt", help="a stock Transformer")
    origin.add_argument(
        "--from",
        dest="decoded",
        type=Path,
        metavar="FILE",
        help="one translation a line, or the output of fairseq-generate in any order",
    )
    parser.add_argument(
        "--format", choices=FORMATS, default="auto", help="what the translations in --from are"
    )
    options.add_teacher_dict(parser)
    parser.add_argument("--beam", type=options.positive, default=1, help="default: 1, greedy")
    options.add_max_tokens(parser, 4096)
    parser.add_argument(
        "--num-shards", type=options.positive, default=1, help="processes in all (1)"
    )
    parser.add_argument("--shard-id", type=int, default=0, help="this one's number, from 0")
    options.add_placement(parser)


def run(args: Namespace) -> None:
    if not 0 <= args.shard_id < args.num_shards:
        raise InputError(
            f"--shard-id must be between 0 and {args.num_shards - 1}, got {args.shard_id}"
        )
    folder = options.folder(args)
    if args.decoded:
        rows = read_decoded(folder, "train", args.decoded, args.format)
        folder.store_distilled("train", rows, f"text from {args.decoded.name}")
        return
    teacher = load_teacher(args.teacher, folder, args.teacher_dict).to(*options.placement(args))
    origin = f"teacher {args.teacher.name} (sha256 {digest_files([args.teacher])})"
    distill(
        folder, teacher, args.beam, args.max_tokens, origin, Shard(args.shard_id, args.num_shards)
    )
