"""`fairseq-ext model-flags`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.checkpoints.flags import model_flags
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.cli import options
from fairseq_ext.files.text import printable
from fairseq_ext.nat.teacher.loading import teacher_vocabularies
from fairseq_ext.nat.teacher.model import build_teacher
from fairseq_ext.nat.training.sizing import student_flags


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="CHECKPOINT")
    text = "print those of a student that can start from this teacher"
    parser.add_argument("--student", action="store_true", help=text)
    options.add_teacher_dict(parser)


def run(args: Namespace) -> None:
    checkpoint = Checkpoint(args.path)
    if not args.student:
        _print(model_flags(checkpoint))
        return
    words = teacher_vocabularies(checkpoint, None, None, args.teacher_dict)
    teacher = build_teacher(checkpoint, words.source_dictionary, words.target_dictionary)
    _print(student_flags(teacher))


def _print(flags: list[str]) -> None:
    """The words stay unquoted, for `$(...)`. Their values come from the checkpoint."""
    print(printable(" ".join(flags)))
