"""`fairseq-ext prepare`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli.options import SPLITS, positive
from fairseq_ext.data.prepare import Vocabulary, prepare


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-s", "--source-lang", required=True)
    parser.add_argument("-t", "--target-lang", required=True)
    for split in SPLITS:
        parser.add_argument(
            f"--{split}",
            required=split == "train",
            metavar="PREFIX",
            help="reads PREFIX.LANG, which may also end in .gz, .bz2 or .xz",
        )
    text = "more text in the source language, for the teacher to translate and the student to learn"
    parser.add_argument("--extra", type=Path, metavar="FILE", help=text)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--sentencepiece", type=Path, metavar="MODEL", help="default: learn one")
    parser.add_argument("--dict", type=Path, metavar="FILE", help="a joint fairseq dictionary")
    parser.add_argument(
        "--vocab-size", type=positive, default=8000, help="the most subwords to learn (8000)"
    )
    parser.add_argument(
        "--separate-dictionaries",
        action="store_true",
        help="one a language; the subwords are joint",
    )


def run(args: Namespace) -> None:
    prefixes = {split: getattr(args, split) for split in SPLITS if getattr(args, split)}
    vocabulary = Vocabulary(
        args.sentencepiece, args.dict, args.vocab_size, args.separate_dictionaries
    )
    prepare((args.source_lang, args.target_lang), prefixes, vocabulary, args.out, args.extra)
