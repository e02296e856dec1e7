"""`fairseq-ext translate-hf`."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.cli import options
from fairseq_ext.cli.screening import add_screening, chosen_screening
from fairseq_ext.errors import InputError
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.nat.teacher.distillation import Shard
from fairseq_ext.nat.teacher.text_teacher import TextTeacher

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    text = "has train.SOURCE, valid.SOURCE or test.SOURCE, and gets their translations"
    parser.add_argument("folder", type=Path, metavar="DIR", help=text)
    options.add_languages(parser)
    options.add_prefix(parser)
    parser.add_argument("--beam", type=options.positive, default=4, help="default: 4")
    add_screening(parser)
    options.add_max_tokens(parser, 1024)
    options.add_shards(parser)
    options.add_placement(parser)


def run(args: Namespace) -> None:
    shard = Shard(args.shard_id, args.num_shards)
    translator = EncoderDecoder(args.model, args.source_lang, args.target_lang, args.prefix)
    languages = translator.direction[:2]
    files = [[args.folder / f"{split}.{lang}" for lang in languages] for split in options.SPLITS]
    if not (files := [pair for pair in files if pair[0].is_file()]):
        raise InputError(
            f"{args.folder} has no train.{languages[0]}; make it with `fairseq-ext split-text`"
        )
    translator.model.to(*options.placement(args))
    teacher = TextTeacher(translator, args.beam, args.max_tokens)
    for source, out in reversed(files):
        if out.exists():
            logger.info("%s is there already; remove it to translate again", out)
        else:
            teacher.translate_file(source, out, shard, chosen_screening(args))
