"""`fairseq-ext distill`."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.cli.screening import add_screening, add_trust_order, chosen_screening
from fairseq_ext.data.decoded import FORMATS, read_decoded
from fairseq_ext.data.folder import EXTRA, PreparedFolder
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import digest_files
from fairseq_ext.nat.teacher.distillation import Shard, distill
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.search import teacher_search
from fairseq_ext.runtime.batching import System


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder(parser)
    origin = parser.add_mutually_exclusive_group(required=True)
    text = "a stock Transformer; repeat the flag for an ensemble"
    origin.add_argument("--teacher", type=Path, action="append", metavar="T.pt", help=text)
    origin.add_argument(
        "--from",
        dest="decoded",
        type=Path,
        metavar="FILE",
        help="one translation a line, or the output of fairseq-generate in any order",
    )
    text = "as --from, for the text of `prepare --extra`"
    parser.add_argument("--extra-from", type=Path, metavar="FILE", help=text)
    parser.add_argument(
        "--format", choices=FORMATS, default="auto", help="what the translations in --from are"
    )
    add_trust_order(parser)
    add_screening(parser)
    options.add_teacher_dict(parser)
    parser.add_argument("--beam", type=options.positive, default=1, help="default: 1, greedy")
    text = "exponent of the length in the beam's scores; above 1, longer output wins more often (1)"
    parser.add_argument("--lenpen", type=float, default=1.0, metavar="R", help=text)
    options.add_ctranslate2(parser)
    options.add_max_tokens(parser, 4096)
    options.add_shards(parser)
    options.add_placement(parser)


def run(args: Namespace) -> None:
    shard = Shard(args.shard_id, args.num_shards)
    if not math.isfinite(args.lenpen):
        raise InputError(f"--lenpen must be a number, got {args.lenpen}")
    if args.extra_from and not args.decoded:
        raise InputError("--extra-from goes with --from; a --teacher translates the extra text too")
    folder = options.folder(args)
    if args.decoded:
        _take_in(folder, args)
        return
    search = _search(folder, args)
    origin = [f"teacher {path.name} (sha256 {digest_files([path])})" for path in args.teacher]
    origin.append(f"beam {args.beam}")
    if args.lenpen != 1:
        origin.append(f"lenpen {args.lenpen}")
    if search.engine:
        origin.append(search.engine)
    distill(folder, search, args.max_tokens, ", ".join(origin), shard, chosen_screening(args))


def _take_in(folder: PreparedFolder, args: Namespace) -> None:
    """Check the translations of --from and --extra-from, and then store them."""
    extra = args.extra_from
    files = {"train": args.decoded}
    if extra:
        files[EXTRA] = extra
    if extra and EXTRA not in folder.splits():
        raise InputError(f"{folder.path} has no extra text; that comes from `prepare --extra`")
    if not extra and EXTRA in folder.splits() and not folder.distilled_origin(EXTRA):
        raise InputError(f"{folder.path} has extra text too; give its translations in --extra-from")
    screening = chosen_screening(args)
    found = {
        split: read_decoded(folder, split, file, args.format, screening, args.trust_order)
        for split, file in files.items()
    }
    for split, rows in found.items():
        folder.store_distilled(split, rows, f"text from {files[split].name}")


def _search(folder: PreparedFolder, args: Namespace) -> System:
    if args.ctranslate2 not in (None, "auto") and len(args.teacher) > 1:
        raise InputError("CTranslate2 runs no ensemble; give one --teacher, or leave it out")
    if args.ctranslate2 not in (None, "auto") and (args.fp16 or args.bf16):
        raise InputError("--ctranslate2 names its own precision; leave out --fp16 and --bf16")
    teachers = [load_teacher(path, folder, args.teacher_dict) for path in args.teacher]
    placement = options.placement(args)
    return teacher_search(teachers, placement, args.ctranslate2, args.beam, args.lenpen)
