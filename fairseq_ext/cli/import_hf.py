"""`fairseq-ext import-hf`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from fairseq_ext.chat_logs.records import holds_records
from fairseq_ext.cli.options import SPLITS, add_languages, add_template_kwargs
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import find_text
from fairseq_ext.hf.causal import wrapping
from fairseq_ext.hf.gpt2 import conversion
from fairseq_ext.hf.pretrained import is_translator, load_config
from fairseq_ext.hf.translators.conversion import import_translator
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder, with model.pt in it"
    )
    add_languages(parser)
    for split in SPLITS:
        text = "JSON, CSV or text; plain, .gz, .bz2 or .xz"
        parser.add_argument(f"--{split}", type=Path, metavar="FILE", help=text)
    text = "whether the files are running text, not prompts (default: for a GPT-2 and plain text)"
    parser.add_argument("--running-text", action=BooleanOptionalAction, help=text)
    add_template_kwargs(parser)


def run(args: Namespace) -> None:
    texts = {split: find_text(getattr(args, split)) for split in SPLITS if getattr(args, split)}
    config = load_config(args.model)
    if is_translator(config):
        if texts or args.running_text or args.chat_template_kwargs:
            raise InputError(
                f"'{args.model}' has an encoder, so it is imported as a teacher, which takes no "
                "text; give that to `fairseq-ext prepare --teacher` afterwards"
            )
        import_translator(EncoderDecoder(args.model, args.source_lang, args.target_lang), args.out)
        return
    if args.source_lang or args.target_lang:
        raise InputError(f"-s and -t are for translators, and '{args.model}' is none")
    converts = config.model_type == "gpt2" and not args.chat_template_kwargs
    is_running = args.running_text
    if is_running is None:
        is_running = converts and not any(map(holds_records, texts.values()))
    if is_running and not converts:
        raise InputError("--running-text needs a GPT-2, and takes no --chat-template-kwargs")
    if is_running:
        conversion.import_model(args.model, texts, args.out)
    else:
        wrapping.import_model(args.model, texts, args.out, args.chat_template_kwargs)
