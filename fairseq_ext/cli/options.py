"""Arguments that several commands share. Importing this needs neither torch nor fairseq."""

import json
import math
import shlex
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fairseq_ext.extras import require
from fairseq_ext.flags import add_flags, given_flags
from fairseq_ext.runtime.search.decoding import OPTIONS, TEACHER_DICT_HELP

if TYPE_CHECKING:
    from fairseq_ext.checkpoints.placement import Placement
    from fairseq_ext.data.folder import PreparedFolder

_Settings = TypeVar("_Settings")


def read_settings(kind: type[_Settings], args: Namespace, **overrides: object) -> _Settings:
    """Fill a dataclass of settings from the parsed arguments of the same names.

    A field that is itself a dataclass is filled likewise. A field without an argument, or whose
    flag was not given and has no default in the parser, keeps its own default.
    """
    assert is_dataclass(kind)
    values = given_flags(kind, args)
    for option in fields(kind):
        if isinstance(option.type, type) and is_dataclass(option.type):
            values[option.name] = read_settings(option.type, args)
    return kind(**(values | overrides))


def positive(text: str) -> int:
    """Parse a whole number above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def whole(text: str) -> int:
    """Parse a whole number, which may be 0."""
    if not text.isdecimal():
        raise ArgumentTypeError(f"'{text}' is not a whole number")
    return int(text)


def _share(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise ArgumentTypeError(f"'{text}' is not a number from 0 to 1")
    return value


def add_folder(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a prepared folder or data-bin")
    add_languages(parser, "folder")


def add_languages(parser: ArgumentParser, owner: str = "translator") -> None:
    parser.add_argument("-s", "--source-lang", help=f"default: the {owner}'s own direction")
    parser.add_argument("-t", "--target-lang")


def folder(args: Namespace) -> "PreparedFolder":
    """Open the folder that the arguments of `add_folder` name."""
    from fairseq_ext.data.folder import PreparedFolder

    return PreparedFolder(args.folder, args.source_lang, args.target_lang)


def add_teacher_dict(parser: ArgumentParser) -> None:
    parser.add_argument("--teacher-dict", type=Path, metavar="PATH", help=TEACHER_DICT_HELP)


def add_decoding(
    parser: ArgumentParser, options: Iterable[Field[Any]] = OPTIONS, several: Iterable[str] = ()
) -> None:
    """Add the teacher and the decoding flags. One that is not given stays out of the result."""
    parser.add_argument("--teacher", type=Path, metavar="T.pt", help="a stock Transformer")
    add_teacher_dict(parser)
    add_flags(parser, options, several=several)


def add_tokenizer(parser: ArgumentParser) -> None:
    """Add the flags that say how raw text is cut. One that is not given stays out of the result."""
    config = require("fairseq_ext.tokenization.tokenizer")
    add_flags(parser, fields(config.TokenizerConfig))


def add_screening(parser: ArgumentParser) -> None:
    """Add the flags for the checks on a teacher's translations."""
    from fairseq_ext.data.screening import MAX_DROPPED

    parser.add_argument(
        "--keep-copies",
        action="store_true",
        help="keep translations that copy their sources, as a corrector's or a summariser's may",
    )
    parser.add_argument(
        "--max-dropped",
        type=_share,
        default=MAX_DROPPED,
        metavar="SHARE",
        help="stop if a larger share of the translations is blank, loops or copies "
        f"({MAX_DROPPED})",
    )


def add_trust_order(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust-order",
        action="store_true",
        help="take the pairs as they are, even if their lengths say that they are out of order",
    )


def add_max_tokens(parser: ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--max-tokens",
        type=positive,
        default=default,
        metavar="N",
        help=f"source tokens a batch ({default})",
    )


def add_shards(parser: ArgumentParser) -> None:
    parser.add_argument("--num-shards", type=positive, default=1, help="processes in all (1)")
    parser.add_argument("--shard-id", type=int, default=0, help="this one's number, from 0")


def add_ctranslate2(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ctranslate2",
        choices=("auto", "float32", "int8", "float16", "bfloat16"),
        help="run the teacher in CTranslate2, in this precision; auto does so where it can",
    )


def add_prefix(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--prefix",
        metavar="TEXT",
        help="text for the start of each source, such as '<2de> ' (default: the model's own)",
    )


def add_join_lines(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--join-lines",
        action=BooleanOptionalAction,
        help="join the lines of each paragraph (default: only in text that is "
        "clearly hard-wrapped)",
    )


def add_aligner(parser: ArgumentParser) -> None:
    from fairseq_ext.align.aligners import ALIGNERS

    parser.add_argument(
        "--aligner",
        choices=ALIGNERS,
        default="auto",
        help="auto takes fast_align if it is on the PATH or named by FAST_ALIGN",
    )


def add_template_kwargs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--chat-template-kwargs",
        type=_json_object,
        default={},
        metavar="JSON",
        help="""variables for the chat template, such as '{"enable_thinking": false}'""",
    )


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"{text!r} is no JSON object")
    return value


def add_train_flags(parser: ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--train-flags",
        type=flag_words,
        default=[],
        metavar="FLAGS",
        help=f"more flags for fairseq-train, as in --train-flags='{example}'",
    )


def flag_words(text: str) -> list[str]:
    """Split another program's flags into words, as a shell would."""
    try:
        return shlex.split(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} has a quote that is not closed") from None


def add_output(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, with all texts")
    parser.add_argument("--show", type=positive, metavar="N", help="print N evenly spaced examples")


def add_placement(parser: ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--fp16", action="store_true", help="run in half precision")
    precision.add_argument("--bf16", action="store_true", help="run in bfloat16")


def placement(args: Namespace) -> "Placement":
    """Choose the device and the precision by the arguments of `add_placement`."""
    placing = require("fairseq_ext.checkpoints.placement")
    return placing.choose_placement(args.cpu, args.fp16, args.bf16)
