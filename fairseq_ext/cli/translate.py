"""`fairseq-ext translate`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import TextFile, printable
from fairseq_ext.flags import given_flags
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.translator import Translator


def add_arguments(parser: ArgumentParser) -> None:
    text = "an exported model; with --path, a folder with the dictionaries and sentencepiece.model"
    parser.add_argument("folder", type=Path, metavar="DIR", help=text)
    parser.add_argument("--path", type=Path, metavar="NAT.pt", help="a student's checkpoint")
    options.add_decoding(parser)
    options.add_tokenizer(parser)
    options.add_placement(parser)
    options.add_max_tokens(parser, 2048)
    parser.add_argument(
        "--input", type=Path, default=Path("-"), metavar="FILE", help="plain, .gz, .bz2 or .xz"
    )
    text = "take each line as one sentence: for text that is split already, and for scoring"
    parser.add_argument("--no-split", action="store_true", help=text)
    text = "print a JSON object for each line, with its sentences, their scores and word alignments"
    parser.add_argument("--json", action="store_true", help=text)
    parser.add_argument(
        "--buffer-size",
        type=options.positive,
        metavar="N",
        help="the most lines that are read ahead and sorted by length (2000)",
    )
    parser.add_argument(
        "--workers",
        type=options.positive,
        default=1,
        metavar="N",
        help="batches decoded at a time; on a CPU, give one a core and set OMP_NUM_THREADS=1",
    )


def run(args: Namespace) -> None:
    if (args.fp16 or args.bf16) and not args.path:
        flag = "--fp16" if args.fp16 else "--bf16"
        raise InputError(f"{flag} goes with the --path of a checkpoint, not with an exported model")
    translator = Translator(
        args.folder,
        args.path,
        teacher=args.teacher,
        teacher_dict=args.teacher_dict,
        split=not args.no_split,
        **options.placement(args)._asdict() if args.path else {},
        **given_flags(Decoding, args),
        **given_flags(TokenizerConfig, args),
    )
    names = "max_tokens", "buffer_size", "workers"
    sizes = {name: getattr(args, name) for name in names if getattr(args, name)}
    translate = translator.details if args.json else translator.stream
    for line in translate(TextFile(args.input), **sizes):
        text = json.dumps(line, ensure_ascii=False) if args.json else str(line)
        print(printable(text) if sys.stdout.isatty() else text, flush=True)
