"""Arguments that several commands share."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.align.aligners import ALIGNERS
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.generators.decoding import ONNX_PRECISIONS, read_decoding
from fairseq_ext.generators.one_pass import RULES
from fairseq_ext.models.device import Placement
from fairseq_ext.tasks.teacher_loading import TEACHER_DICT_HELP
from fairseq_ext.tasks.translation_distill import TranslationDistillConfig
from fairseq_ext.tasks.translator import Translator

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


def add_decoding(parser: ArgumentParser, **several: Any) -> None:
    """The task's decoding flags. `nargs="+"` allows several rules and numbers of samples."""
    add = parser.add_argument
    add("--teacher", type=Path, metavar="T.pt", help="a stock Transformer")
    add_teacher_dict(parser)
    helps = TranslationDistillConfig.__dataclass_fields__
    for name, options in (
        ("fertility_decoding", {"choices": RULES, **several}),
        ("nat_remove_repeats", {"action": "store_true"}),
        ("nat_extra_copies", {"type": float, "metavar": "R"}),
        ("nat_bf16", {"action": "store_true"}),
        ("nat_onnx", {"choices": ONNX_PRECISIONS}),
        ("npd_samples", {"type": int, "metavar": "N", **several}),
        ("npd_k_best", {"action": "store_true"}),
        ("npd_temperature", {"type": float, "metavar": "T"}),
        ("npd_max_tokens", {"type": int, "metavar": "N"}),
    ):
        text = helps[name].metadata["help"]
        add(f"--{name.replace('_', '-')}", default=SUPPRESS, help=text, **options)
    add("--lenpen", type=float, default=1.0, help="exponent of the length in NPD's scores (1)")
    add("--seed", type=int, default=1, help="for NPD's samples (1)")


def add_max_tokens(parser: ArgumentParser, default: int) -> None:
    text = f"source tokens a batch ({default})"
    parser.add_argument("--max-tokens", type=positive, default=default, metavar="N", help=text)


def add_translator(parser: ArgumentParser) -> None:
    text = "holds the dictionaries and sentencepiece.model"
    parser.add_argument("folder", type=Path, metavar="DIR", help=text)
    parser.add_argument("--path", type=Path, required=True, metavar="NAT.pt", help="the student")
    add_decoding(parser)
    add_placement(parser)


def translator(args: Namespace) -> Translator:
    return Translator(
        args.folder,
        args.path,
        teacher=args.teacher,
        teacher_dict=args.teacher_dict,
        **placement(args)._asdict(),
        **asdict(read_decoding(args)),
    )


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
