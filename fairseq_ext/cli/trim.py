"""`fairseq-ext trim`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.flags import given_flags
from fairseq_ext.nat.teacher.trimming import SIZE, trim
from fairseq_ext.tokenization.config import TokenizerConfig


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_folder(parser)
    add("--teacher", type=Path, required=True, metavar="T.pt", help="the one that has distilled it")
    options.add_teacher_dict(parser)
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, with model.pt in it")
    text = f"the symbols to keep, unless the text itself has more ({SIZE})"
    add("--vocab-size", type=options.positive, default=SIZE, metavar="N", help=text)
    options.add_tokenizer(parser)


def run(args: Namespace) -> None:
    config = TokenizerConfig(**given_flags(TokenizerConfig, args))
    trim(options.folder(args), args.teacher, args.teacher_dict, config, args.vocab_size, args.out)
