"""`fairseq-ext export`."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.checkpoints.averaging import average, write_checkpoint
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.cli import options
from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.flags import flag_of, given_flags
from fairseq_ext.nat.student.loading import (
    is_student,
    load_student,
    read_student,
    student_vocabularies,
)
from fairseq_ext.nat.student.model import FORMAT
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.training.statistics import complete
from fairseq_ext.runtime.search.decoding import PRECISIONS, SETTINGS, Decoding, check_teacher
from fairseq_ext.tokenization.config import TokenizerConfig

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    text = "holds the dictionaries and sentencepiece.model; --checkpoint can do without it"
    add("folder", type=Path, nargs="?", metavar="DIR", help=text)
    text = "the student; several are averaged"
    add("--path", type=Path, nargs="+", action="extend", required=True, metavar="NAT.pt", help=text)
    add("--out", type=Path, required=True, metavar="MODEL", help="a new folder, or a new file")
    add("--precision", choices=PRECISIONS, help="of the graphs' products (float32)")
    text = "write a stock checkpoint without optimizer state, of any model, in place of a folder"
    add("--checkpoint", action="store_true", help=text)
    options.add_decoding(parser, SETTINGS)
    options.add_tokenizer(parser)


def run(args: Namespace) -> None:
    (_export_checkpoint if args.checkpoint else _export_folder)(args)


def _export_checkpoint(args: Namespace) -> None:
    others = [name for name in ("precision", "teacher", "teacher_dict") if getattr(args, name)]
    given = *others, *given_flags(Decoding, args), *given_flags(TokenizerConfig, args)
    if flags := ", ".join(map(flag_of, given)):
        raise InputError(f"a checkpoint cannot store {flags}; leave that or --checkpoint out")
    checkpoint = average(map(Checkpoint, args.path))
    settings = {}
    if args.folder and is_student(checkpoint):
        words = student_vocabularies(checkpoint, args.folder)
        if complete(student := load_student(checkpoint, words), words):
            counts = {k: x for k, x in student.state_dict().items() if not x.is_floating_point()}
            checkpoint.weights.update(counts)
            settings = {"nat_format": FORMAT}
    write_checkpoint(checkpoint, args.out, **settings)
    logger.info("wrote %s", args.out)


def _export_folder(args: Namespace) -> None:
    if not args.folder:
        raise InputError("give DIR, the folder with the student's dictionaries, before --path")
    decoding = Decoding(**given_flags(Decoding, args))
    tokenizer_config = TokenizerConfig(**given_flags(TokenizerConfig, args))
    check_teacher(decoding, args.teacher)
    checkpoint = average(map(read_student, args.path))
    words = student_vocabularies(checkpoint, args.folder)
    require("fairseq_ext.nat.engines.export").export_student(
        load_student(checkpoint, words),
        load_teacher(args.teacher, words, args.teacher_dict) if args.teacher else None,
        words,
        tokenizer_config,
        decoding,
        args.precision or PRECISIONS[0],
        args.out,
    )
