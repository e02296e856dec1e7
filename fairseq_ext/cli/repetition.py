"""`fairseq-ext repetition`."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import one_line
from fairseq_ext.hf.exchanges import read_exchange
from fairseq_ext.hf.messages import Message, first_loop, parts_of, said
from fairseq_ext.hf.records import Record, read_records
from fairseq_ext.ops.repetition import ORDERS, seq_rep, uniq_seq

logger = logging.getLogger(__name__)

_SHOWN = 60  # Characters of a loop.


def add_arguments(parser: ArgumentParser) -> None:
    text = "a log of answers, or one text a line; - reads stdin"
    parser.add_argument("file", type=Path, metavar="LOG", help=text)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _answers(record: Record) -> Iterator[Message]:
    """Every turn of the assistant, since a model may have written each."""
    if isinstance(record.value, str):
        yield said("assistant", record.value)
        return
    exchange = read_exchange(record.value, record.place)
    earlier = exchange.prompt if isinstance(exchange.prompt, list) else []
    yield from (turn for turn in earlier + exchange.answers if turn["role"] == "assistant")


def run(args: Namespace) -> None:
    texts: list[list[str]] = []
    loops: list[dict[str, Any]] = []
    known: dict[str, str] = {}  # Each word is held once.
    for record in read_records(args.file):
        for number, answer in enumerate(_answers(record), 1):
            if parts := parts_of(answer):
                texts.append([known.setdefault(w, w) for w in " ".join(parts.values()).split()])
            if found := first_loop(answer):
                part, start = found
                where = {"line": record.number, "answer": number, "part": part, "start": start}
                loops.append(where | {"text": parts[part][start : start + _SHOWN]})
    if not texts:
        raise InputError(f"{args.file} holds no text, or none that is an answer")
    shares = {f"seq-rep-{n}": seq_rep(texts, n) for n in ORDERS}
    if args.json:
        counts = {"uniq-seq": uniq_seq(texts), "answers": len(texts), "loops": loops}
        print(json.dumps(shares | counts))
        return
    for name, share in shares.items():
        print(name, "n/a" if share is None else f"{share:.4f}", sep="\t")
    print("uniq-seq", uniq_seq(texts), sep="\t")
    for loop in loops:
        turn = f", answer {loop['answer']}" * (loop["answer"] > 1)
        place = f"line {loop['line']}{turn}, {loop['part']}, character {loop['start']}"
        print("loop", f"{place}: {one_line(loop['text'])}", sep="\t")
    logger.info("%d of %d answers loop", len(loops), len(texts))
