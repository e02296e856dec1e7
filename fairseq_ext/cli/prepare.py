"""`fairseq-ext prepare`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.nat.commands.prepare import VOCAB_SIZE, PrepareSettings, prepare_folder


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_languages(parser, "teacher")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="source text alone, as sentences or paragraphs, in place of the three splits",
    )
    options.add_join_lines(parser)
    prefix_help = "reads PREFIX.LANG, which may also end in .gz, .bz2 or .xz"
    given.add_argument("--train", metavar="PREFIX", help=prefix_help)
    add("--valid", metavar="PREFIX", help=prefix_help)
    add("--test", metavar="PREFIX", help=prefix_help)
    add(
        "--distilled",
        action="store_true",
        help="the targets of all splits are a teacher's translations, not references",
    )
    options.add_screening(parser)
    options.add_trust_order(parser)
    add(
        "--extra",
        type=Path,
        metavar="FILE",
        help="more text in the source language, for the teacher to translate and "
        "the student to learn",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add("--teacher", type=Path, metavar="T.pt", help="take its dictionaries and subwords")
    options.add_teacher_dict(parser)
    options.add_tokenizer(parser)
    add("--sentencepiece", type=Path, metavar="MODEL", help="default: learn one")
    add("--dict", dest="dictionary", type=Path, metavar="FILE", help="a joint fairseq dictionary")
    add(
        "--vocab-size",
        type=options.positive,
        help=f"the most subwords to learn ({VOCAB_SIZE})",
    )
    add(
        "--separate-dictionaries",
        action="store_true",
        help="one a language; the subwords are joint",
    )


def run(args: Namespace) -> None:
    prepare_folder(options.read_settings(PrepareSettings, args))
