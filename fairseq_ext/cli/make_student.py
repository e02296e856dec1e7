"""`fairseq-ext make-student`."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fairseq_ext.cli import options
from fairseq_ext.cli.screening import add_screening
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.source_text import check_text_file
from fairseq_ext.files.text import find_text
from fairseq_ext.nat.engines.export import fits_onnx
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.trimming import SIZE
from fairseq_ext.shell import shell_word
from fairseq_ext.workflows.commands import SAVES, Commands, Inputs, working_in
from fairseq_ext.workflows.make_student.hardware import Hardware, add_hardware
from fairseq_ext.workflows.make_student.preview import SHOWN
from fairseq_ext.workflows.make_student.student import FROM_NOTHING, Student
from fairseq_ext.workflows.make_student.teachers import Distilled, Source
from fairseq_ext.workflows.make_student.verdict import SLACK, judge, summary

logger = logging.getLogger(__name__)

_SINGLES = 50
_OUTPUTS = ("teacher", "text", "data", "trimmed", SAVES, "trial", "model")
_REPORTS = ("trial.json", "report.json")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("teacher", metavar="TEACHER", help="a name on the hub, a folder or a fairseq checkpoint")
    add("text", type=Path, metavar="TEXT", help="source text, as sentences or paragraphs")
    add("--out", type=Path, required=True, metavar="DIR", help="the same one again goes on")
    options.add_languages(parser, "teacher")
    text = "the length of training (default: by the size of the text)"
    add("--max-update", type=options.positive, metavar="N", help=text)
    add("--beam", type=options.positive, default=4, help="the teacher's (4)")
    text = f"the teacher's subwords to keep ({SIZE}), "
    text += f"or those to learn with --by-text ({options.VOCAB_SIZE})"
    add("--vocab-size", type=options.positive, metavar="N", help=text)
    add("--by-text", action="store_true", help="learn from the teacher's translations alone")
    options.add_prefix(parser)
    options.add_train_flags(parser, "--decoder-layers 1")
    options.add_join_lines(parser)
    add_screening(parser)
    add_hardware(parser)
    options.add_teacher_dict(parser)
    options.add_tokenizer(parser)


def run(args: Namespace) -> None:
    """All that can be checked quickly is checked before the folder is made."""
    text = find_text(args.text)
    hardware = Hardware.choose(args)
    FROM_NOTHING.training_flags(args, hardware)  # Any student takes the same flags.
    source = Source(args, hardware)
    sentences = check_text_file(text, source.languages[0], args.join_lines)

    inputs = [args.teacher, text, args.teacher_dict]
    outputs = (*_OUTPUTS, *_REPORTS)
    with working_in(args.out, "make-student", outputs, inputs, args.user_dir) as commands:
        source.try_out(commands, sentences[-SHOWN:])
        distilled = source.distill(commands, text)
        commands.add("align", ["align", distilled.data], Inputs([distilled.stage]))
        student, can_verify = _student(distilled)
        student.train(commands, distilled.data, args, hardware)
        print(_export(commands, distilled, can_verify, source.tokenizer_flags, args.beam))
    print(f"\nTranslate with: fairseq-ext translate {shell_word(args.out / 'model')} < FILE")


def _student(distilled: Distilled) -> tuple[Student, bool]:
    """Size the student, and tell whether an export can hold its teacher too."""
    if not distilled.teacher:
        return FROM_NOTHING, False
    folder = PreparedFolder(distilled.data)
    teacher = load_teacher(distilled.teacher, folder, distilled.teacher_dict)
    if not (can_verify := fits_onnx(teacher)):
        logger.warning("the teacher is too large for an export, so that will not verify")
    return Student.of(teacher, distilled.teacher_flags), can_verify


def _export(
    commands: Commands, distilled: Distilled, can_verify: bool, tokenizer: list[Any], beam: int
) -> str:
    """The validation split chooses the export's settings, and the test split is for the table."""
    out = commands.folder
    student = out / SAVES / "checkpoint_last.pt"
    export = ["export", distilled.data, "--path", student, *tokenizer]
    verify = []
    if can_verify:
        export += distilled.teacher_flags
        verify = ["--verify", SLACK]
    evaluate = ["evaluate-mt", distilled.data, *distilled.teacher_flags]
    evaluate += ["--beam", beam, "--greedy", *verify, "--cpu"]
    if distilled.teacher:
        evaluate += ["--ctranslate2", "auto"]

    words = [*export, "--precision", "int8", "--out", out / "trial"]
    commands.make(["trial"], words, Inputs([SAVES]))
    words = [*evaluate, "--split", "valid", "--path", student, "--path", out / "trial"]
    verdict = judge(commands.measure(["trial.json"], words, Inputs(["trial"])))

    words = [*export, "--precision", verdict.precision]
    if verdict.falls_short:
        words += verify
    commands.make(["model"], [*words, "--out", out / "model"], Inputs([SAVES]))
    words = [*evaluate, "--path", out / "model", "--singles", _SINGLES]
    return summary(commands.measure(["report.json"], words, Inputs(["model"])), verdict)
