"""`fairseq-ext cure`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.files.display import printable
from fairseq_ext.workflows.cure.settings import CureSettings
from fairseq_ext.workflows.cure.summary import summarize_cure
from fairseq_ext.workflows.cure.workflow import cure_model


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the hub, or a folder")
    add("prompts", type=Path, metavar="PROMPTS", help="a log: JSON, CSV, or one prompt a line")
    add("--out", type=Path, required=True, metavar="DIR", help="the same one again goes on")
    add(
        "--test",
        type=Path,
        metavar="FILE",
        help="the prompts to measure on (default: a fifth of PROMPTS, and at most 100)",
    )
    add("--sentences", type=Path, metavar="FILE", help="for the copying tests, one a line")
    add(
        "--max-update",
        type=options.positive,
        default=CureSettings.max_update,
        metavar="N",
        help=f"the most updates of training ({CureSettings.max_update})",
    )
    add(
        "--continuation-length",
        type=options.positive,
        default=CureSettings.continuation_length,
        metavar="N",
        help=f"the most tokens of an answer ({CureSettings.continuation_length})",
    )
    options.add_train_flags(parser, "--seed 2")
    options.add_template_kwargs(parser)
    options.add_placement(parser)


def run(args: Namespace) -> None:
    result = cure_model(options.read_settings(CureSettings, args))
    print(summarize_cure(result.tables))
    print()
    print(printable(f"The cured model is in {result.model}"))
    if result.adapter:
        print(printable(f"Its adapter is in {result.adapter}"))
    print(printable(f"Read the answers in {result.page}"))
