"""`fairseq-ext explain`."""

import logging
from argparse import ArgumentParser, Namespace
from itertools import islice
from pathlib import Path

import numpy as np
from tabulate import tabulate

from fairseq_ext.cli import options
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import check_text, clean_line, printable, read_lines
from fairseq_ext.flags import given_flags
from fairseq_ext.nat.engines.loading import load_search
from fairseq_ext.runtime.batching import CUT_SHORT
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.text.source import SourceReader
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.tokenization.special_ids import UNK
from fairseq_ext.tokenization.tokenizer import describe_unknown

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    text = "holds the dictionaries and sentencepiece.model"
    parser.add_argument("folder", type=Path, metavar="DIR", help=text)
    parser.add_argument("--path", type=Path, required=True, metavar="NAT.pt", help="the student")
    options.add_decoding(parser)
    options.add_tokenizer(parser)
    options.add_placement(parser)
    parser.add_argument("--text", help="the sentence (default: the first line of standard input)")


def run(args: Namespace) -> None:
    decoding = Decoding(**given_flags(Decoding, args))
    tokenizer_config = TokenizerConfig(**given_flags(TokenizerConfig, args))
    tokenizer, search = load_search(
        args.folder,
        args.path,
        args.teacher,
        args.teacher_dict,
        *options.placement(args),
        decoding,
        tokenizer_config,
    )
    text = next(read_lines(Path("-")), "") if args.text is None else args.text
    check_text(text, "--text")
    source = SourceReader(tokenizer).read_paired(clean_line(text))
    tokenizer.check([source.cut], "the sentence")
    pieces = source.subwords
    if not 0 < len(pieces) < search.source_limit:
        raise InputError(
            f"give a sentence of 1 to {search.source_limit - 1} subwords, not {len(pieces)}"
        )
    tokens = source.tokens
    if UNK in tokens:
        logger.warning(describe_unknown(tokens.count(UNK), len(pieces), "the sentence"))
    (found,) = search.hypotheses([tokens])
    if found[0].cut_short:
        logger.warning("%s; split the sentence", CUT_SHORT)
    fertilities = [np.bincount(one.copied).tolist() for one in found]

    output = (printable(tokenizer.target[token]) for token in found[0].tokens)
    rows = []
    for piece, fertility in zip([*map(printable, pieces), "</s>"], fertilities[0], strict=True):
        copies = "  ".join([piece] * fertility)
        rows.append((piece, fertility, copies, "  ".join(islice(output, fertility))))
    print(tabulate(rows, ("source", "fertility", "copies", "output"), disable_numparse=True))
    judge = "teacher" if search.is_ranked else "student"
    texts = (tokenizer.text(one.tokens) for one in found)
    ranked = [
        (f"{search.score(one):.3f}", " ".join(map(str, counts)), printable(text))
        for one, counts, text in zip(found, fertilities, texts, strict=True)
    ]
    print()
    print(
        tabulate(ranked, (f"{judge}'s score", "fertilities", "translation"), disable_numparse=True)
    )
