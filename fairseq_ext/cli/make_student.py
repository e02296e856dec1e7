"""`fairseq-ext make-student`."""

import logging
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.checkpoints.placement import has_usable_gpu
from fairseq_ext.checkpoints.start import check_training_flags
from fairseq_ext.cli import options
from fairseq_ext.cli.making.teachers import Distilled, Source
from fairseq_ext.cli.making.verdict import SLACK, judge, summary
from fairseq_ext.cli.pipeline.commands import Commands, working_in
from fairseq_ext.data.folder import DISTILLED, PreparedFolder
from fairseq_ext.data.source_text import check_text_file
from fairseq_ext.files.text import find_text
from fairseq_ext.nat.export import fits_onnx
from fairseq_ext.nat.sizing import Schedule, peak_rate, student_flags
from fairseq_ext.nat.teacher_loading import load_teacher
from fairseq_ext.nat.trimming import SIZE

logger = logging.getLogger(__name__)

_TRAINING = (
    "--task translation_distill --criterion nat_fertility_loss --nat-glancing 0.5 "
    "--label-smoothing 0.1 --optimizer adam --adam-betas (0.9,0.98) --weight-decay 0.01 "
    "--clip-norm 1 --lr-scheduler polynomial_decay --eval-bleu --no-epoch-checkpoints "
    "--save-interval-updates 500 --keep-interval-updates 1 --save-interval 1000000 "
    "--validate-interval 1000000 --skip-invalid-size-inputs-valid-test"
)
_WARMUP_SHARE, _SINGLES = 0.04, 50
_OUTPUTS = ("teacher", "text", "data", "trimmed", "checkpoints", "trial", "model")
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
    text = "more flags for fairseq-train, as in --train-flags='--decoder-layers 1'"
    add("--train-flags", type=shlex.split, default=[], metavar="FLAGS", help=text)
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    options.add_teacher_dict(parser)
    options.add_tokenizer(parser)


def run(args: Namespace) -> None:
    """All that can be checked quickly is checked before the folder is made."""
    text = find_text(args.text)
    check_training_flags([*_TRAINING.split(), "--arch", "nat_fertility", *args.train_flags])
    gpus = torch.cuda.device_count() if not args.cpu and has_usable_gpu() else 0
    source = Source(args, gpus)
    check_text_file(text, source.languages[0])
    with working_in(args.out, "make-student", (*_OUTPUTS, *_REPORTS)) as commands:
        distilled = source.distill(commands, text)
        commands.add("align", ["align", distilled.data], [distilled.stage])
        can_verify = _train(commands, distilled, args, gpus)
        print(_export(commands, distilled, can_verify, source.tokenizer_flags, args.beam))
    model = shlex.quote(str(args.out / "model"))
    print(f"\nTranslate with: fairseq-ext translate {model} < FILE")


def _train(commands: Commands, distilled: Distilled, args: Namespace, gpus: int) -> bool:
    """The result tells whether an export can hold the teacher."""
    flags, rate, can_verify = _student(distilled)
    targets = PreparedFolder(distilled.data).targets("train", DISTILLED)
    updates, max_tokens, dropout = Schedule.of(int(targets.sizes.sum()), gpus, args.max_update)
    flags += [*_TRAINING.split(), "--lr", f"{rate:.2g}", "--dropout", dropout]
    flags += ["--max-tokens", max_tokens, "--warmup-updates", int(_WARMUP_SHARE * updates)]
    flags += ["--total-num-update", updates, "--max-update", updates]
    flags += ["--fp16"] if gpus else ["--cpu", "--fast-cpu", "--num-workers", 0]
    flags += ["--distributed-world-size", max(gpus, 1), *args.train_flags]
    commands.train(distilled.data, args.out / "checkpoints", flags, updates, ["align"])
    return can_verify


def _student(distilled: Distilled) -> tuple[list[Any], float, bool]:
    """Its flags, its peak learning rate, and whether an export can hold the teacher too."""
    if not distilled.teacher:
        return ["--arch", "nat_fertility_fast"], peak_rate(None), False
    folder = PreparedFolder(distilled.data)
    teacher = load_teacher(distilled.teacher, folder, distilled.teacher_dict)
    if not (can_verify := fits_onnx(teacher)):
        logger.warning("the teacher is too large for an export, so that will not verify")
    flags = [*student_flags(teacher), *distilled.teacher_flags, "--teacher-init", "all"]
    return flags, peak_rate(teacher), can_verify


def _export(
    commands: Commands, distilled: Distilled, can_verify: bool, tokenizer: list[Any], beam: int
) -> str:
    """The validation split chooses the export's settings, and the test split is for the table."""
    out, data = commands.folder, distilled.data
    student = out / "checkpoints" / "checkpoint_last.pt"
    export = ["export", data, "--path", student, *tokenizer, *distilled.teacher_flags * can_verify]
    verify = ["--verify", SLACK] * can_verify
    evaluate = ["evaluate-mt", data, *distilled.teacher_flags, "--beam", beam, "--greedy", *verify]
    evaluate += ["--cpu", *["--ctranslate2", "auto"] * bool(distilled.teacher)]

    words = [*export, "--precision", "int8", "--out", out / "trial"]
    commands.make(["trial"], words, ["checkpoints"])
    words = [*evaluate, "--split", "valid", "--path", student, "--path", out / "trial"]
    verdict = judge(commands.measure(["trial.json"], words, ["trial"]))

    words = [*export, "--precision", verdict.precision, *verify * verdict.falls_short]
    commands.make(["model"], [*words, "--out", out / "model"], ["checkpoints"])
    words = [*evaluate, "--path", out / "model", "--singles", _SINGLES]
    return summary(commands.measure(["report.json"], words, ["model"]), verdict)
