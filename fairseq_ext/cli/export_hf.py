"""`fairseq-ext export-hf`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.hf.commands import ExportHfSettings, export_hf_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DATA", help="the folder that import-hf made")
    parser.add_argument("--path", type=Path, required=True, help="the checkpoint")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--adapter", action="store_true", help="write the LoRA adapter alone, not a merged model"
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="of the whole model's weights (default: as they came)",
    )


def run(args: Namespace) -> None:
    export_hf_model(options.read_settings(ExportHfSettings, args))
