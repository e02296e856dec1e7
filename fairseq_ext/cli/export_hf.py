"""`fairseq-ext export-hf`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.hf.causal import wrapping
from fairseq_ext.hf.causal.chat_folder import ChatFolder, is_chat_folder
from fairseq_ext.hf.gpt2 import conversion


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DATA", help="the folder that import-hf made")
    parser.add_argument("--path", type=Path, required=True, help="the checkpoint")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--adapter", action="store_true", help="write the LoRA adapter alone, not a merged model"
    )
    text = "of the whole model's weights (default: as they came)"
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help=text)


def run(args: Namespace) -> None:
    dtype = args.dtype and getattr(torch, args.dtype)
    if args.adapter and dtype:
        raise InputError("an adapter is small, and stays in float32; leave out --dtype")
    if args.adapter and not is_chat_folder(args.folder):
        raise InputError(f"{args.folder} is no chat folder, so its models have no adapter")
    if args.adapter:
        wrapping.export_adapter(ChatFolder(args.folder), args.path, args.out)
    elif is_chat_folder(args.folder):
        wrapping.export_model(ChatFolder(args.folder), args.path, args.out, dtype)
    else:
        conversion.export_model(TextFolder(args.folder), args.path, args.out, dtype)
