"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

import torch

from fairseq_ext.align.aligners import ALIGNERS
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.models.device import Placement
from fairseq_ext.tasks.teacher_loading import TEACHER_DICT_HELP

SPLITS = ("train", "valid", "test")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def add_folder(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a prepared folder or data-bin")
    parser.add_argument("-s", "--source-lang", help="default: the folder's own direction")
    parser.add_argument("-t", "--target-lang")


def folder(args: Namespace) -> PreparedFolder:
    return PreparedFolder(args.folder, args.source_lang, args.target_lang)


def add_teacher_dict(parser: ArgumentParser) -> None:
    parser.add_argument("--teacher-dict", type=Path, metavar="PATH", help=TEACHER_DICT_HELP)


def add_aligner(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--aligner",
        choices=ALIGNERS,
        default="auto",
        help="auto takes fast_align if it is on the PATH or named by FAST_ALIGN",
    )


def add_output(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, with all texts")
    parser.add_argument("--show", type=positive, metavar="N", help="print N evenly spaced examples")


def add_placement(parser: ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--fp16", action="store_true", help="run in half precision")


def placement(args: Namespace) -> Placement:
    device = "cuda" if torch.cuda.is_available() and not args.cpu else "cpu"
    return Placement(torch.device(device), torch.float16 if args.fp16 else torch.float32)
