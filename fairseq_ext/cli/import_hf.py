"""`fairseq-ext import-hf`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.data.source_text import SPLITS
from fairseq_ext.hf.commands import ImportHfSettings, import_hf_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder, with model.pt in it"
    )
    options.add_languages(parser)
    for split in SPLITS:
        parser.add_argument(
            f"--{split}",
            type=Path,
            metavar="FILE",
            help="JSON, CSV or text; plain, .gz, .bz2 or .xz",
        )
    parser.add_argument(
        "--running-text",
        action=BooleanOptionalAction,
        help="for a GPT-2: whether the files are running text, not prompts; one of the two is "
        "needed unless their names say JSON, CSV or TSV",
    )
    options.add_template_kwargs(parser)


def run(args: Namespace) -> None:
    import_hf_model(options.read_settings(ImportHfSettings, args))
