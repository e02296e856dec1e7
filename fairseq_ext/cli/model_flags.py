"""`fairseq-ext model-flags`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.checkpoints.flags import model_flags
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.cli import options
from fairseq_ext.files.display import printable
from fairseq_ext.nat.teacher.loading import teacher_vocabularies
from fairseq_ext.nat.teacher.model import build_teacher
from fairseq_ext.nat.training.sizing import student_flags


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="CHECKPOINT")
    parser.add_argument(
        "--student",
        action="store_true",
        help="print those of a student that can start from this teacher",
    )
    options.add_teacher_dict(parser)


def run(args: Namespace) -> None:
    checkpoint = Checkpoint(args.path)
    if args.student:
        vocabularies = teacher_vocabularies(checkpoint, None, None, args.teacher_dict)
        teacher = build_teacher(
            checkpoint, vocabularies.source_dictionary, vocabularies.target_dictionary
        )
        flags = student_flags(teacher)
    else:
        flags = model_flags(checkpoint)
    # The words stay unquoted, for `$(...)`. A checkpoint's values may hold control characters.
    print(printable(" ".join(flags)))
