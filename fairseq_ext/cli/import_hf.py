"""`fairseq-ext import-hf`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli.options import SPLITS, add_template_kwargs
from fairseq_ext.files.text import find_text
from fairseq_ext.hf import conversion, wrapping
from fairseq_ext.hf.pretrained import load_config
from fairseq_ext.hf.records import has_log_name


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder, with model.pt in it"
    )
    for split in SPLITS:
        text = "JSON, CSV or text; plain, .gz, .bz2 or .xz"
        parser.add_argument(f"--{split}", type=Path, metavar="FILE", help=text)
    add_template_kwargs(parser)


def run(args: Namespace) -> None:
    texts = {split: find_text(getattr(args, split)) for split in SPLITS if getattr(args, split)}
    is_gpt2 = load_config(args.model).model_type == "gpt2"
    if is_gpt2 and not (args.chat_template_kwargs or any(map(has_log_name, texts.values()))):
        conversion.import_model(args.model, texts, args.out)
    else:
        wrapping.import_model(args.model, texts, args.out, args.chat_template_kwargs)
