"""Arguments that several commands share. Importing this needs neither torch nor fairseq."""

import json
import shlex
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import Field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairseq_ext.extras import require
from fairseq_ext.flags import add_flags
from fairseq_ext.runtime.search.decoding import OPTIONS, TEACHER_DICT_HELP

if TYPE_CHECKING:
    from fairseq_ext.checkpoints.placement import Placement
    from fairseq_ext.data.folder import PreparedFolder

SPLITS = ("train", "valid", "test")
VOCAB_SIZE = 8000
"""The subwords that are learnt, by default."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def whole(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"'{text}' is not a whole number")
    return int(text)


def add_folder(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a prepared folder or data-bin")
    add_languages(parser, "folder")


def add_languages(parser: ArgumentParser, owner: str = "translator") -> None:
    parser.add_argument("-s", "--source-lang", help=f"default: the {owner}'s own direction")
    parser.add_argument("-t", "--target-lang")


def folder(args: Namespace) -> "PreparedFolder":
    from fairseq_ext.data.folder import PreparedFolder

    return PreparedFolder(args.folder, args.source_lang, args.target_lang)


def add_teacher_dict(parser: ArgumentParser) -> None:
    parser.add_argument("--teacher-dict", type=Path, metavar="PATH", help=TEACHER_DICT_HELP)


def add_decoding(
    parser: ArgumentParser, options: Iterable[Field[Any]] = OPTIONS, several: Iterable[str] = ()
) -> None:
    """The teacher and the decoding flags. One that is not given stays out of the result."""
    parser.add_argument("--teacher", type=Path, metavar="T.pt", help="a stock Transformer")
    add_teacher_dict(parser)
    add_flags(parser, options, several=several)


def add_tokenizer(parser: ArgumentParser) -> None:
    """How raw text is cut into the model's tokens. A flag that is not given stays out."""
    add_flags(parser, fields(require("fairseq_ext.tokenization.config").TokenizerConfig))


def add_max_tokens(parser: ArgumentParser, default: int) -> None:
    text = f"source tokens a batch ({default})"
    parser.add_argument("--max-tokens", type=positive, default=default, metavar="N", help=text)


def add_shards(parser: ArgumentParser) -> None:
    parser.add_argument("--num-shards", type=positive, default=1, help="processes in all (1)")
    parser.add_argument("--shard-id", type=int, default=0, help="this one's number, from 0")


def add_ctranslate2(parser: ArgumentParser) -> None:
    text = "run the teacher in CTranslate2, in this precision; auto does so where it can"
    choices = "auto", "float32", "int8", "float16", "bfloat16"
    parser.add_argument("--ctranslate2", choices=choices, help=text)


def add_prefix(parser: ArgumentParser) -> None:
    text = "text for the start of each source, such as '<2de> ' (default: the model's own)"
    parser.add_argument("--prefix", metavar="TEXT", help=text)


def add_join_lines(parser: ArgumentParser) -> None:
    text = "join the lines of each paragraph (default: only in text that is clearly hard-wrapped)"
    parser.add_argument("--join-lines", action=BooleanOptionalAction, help=text)


def add_aligner(parser: ArgumentParser) -> None:
    from fairseq_ext.align.aligners import ALIGNERS

    parser.add_argument(
        "--aligner",
        choices=ALIGNERS,
        default="auto",
        help="auto takes fast_align if it is on the PATH or named by FAST_ALIGN",
    )


def add_template_kwargs(parser: ArgumentParser) -> None:
    text = """variables for the chat template, such as '{"enable_thinking": false}'"""
    parser.add_argument(
        "--chat-template-kwargs", type=_json_object, default={}, metavar="JSON", help=text
    )


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise ArgumentTypeError(f"{text!r} is no JSON object")


def add_train_flags(parser: ArgumentParser, example: str) -> None:
    text = f"more flags for fairseq-train, as in --train-flags='{example}'"
    parser.add_argument("--train-flags", type=flag_words, default=[], metavar="FLAGS", help=text)


def flag_words(text: str) -> list[str]:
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
    return require("fairseq_ext.checkpoints.placement").choose_placement(
        args.cpu, args.fp16, args.bf16
    )
