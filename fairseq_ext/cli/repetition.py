"""`fairseq-ext repetition`."""

import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fairseq_ext.chat_logs.apis.streams import read_log
from fairseq_ext.chat_logs.call_loops import CallLoops
from fairseq_ext.chat_logs.exchanges import read_exchange
from fairseq_ext.chat_logs.messages import Message, first_loop, parts_of, said
from fairseq_ext.chat_logs.records import Record
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import name_lines, one_line
from fairseq_ext.ops.repetition import ORDERS, seq_rep, uniq_seq

logger = logging.getLogger(__name__)

_SHOWN = 60  # Characters of a loop.


def add_arguments(parser: ArgumentParser) -> None:
    text = "a log of answers, or one text a line; - reads stdin"
    parser.add_argument("file", type=Path, metavar="LOG", help=text)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


class _Findings:
    """What the records of a log have shown so far."""

    def __init__(self) -> None:
        self.texts: list[list[str]] = []
        """The words of each answer."""
        self.loops: dict[tuple[int, int], dict[str, Any]] = {}
        """By line and answer."""
        self.records = 0
        self.is_plain_text = True
        self.unanswered: list[int] = []
        self.partly_read: list[int] = []
        """The lines whose answer has text, and also parts of an unknown kind."""
        self.first_fault: InputError | None = None
        self._words: dict[str, str] = {}  # Each is held once.
        self._call_loops = CallLoops()

    def add(self, record: Record) -> None:
        """Read every turn of the assistant in a record, since a model may have written each."""
        self.records += 1
        if isinstance(record.value, str):
            if not self._add_answer(said("assistant", record.value), record.number, 1):
                self.unanswered.append(record.number)
            return
        self.is_plain_text = False
        try:
            exchange = read_exchange(record.value, record.place)
        except InputError as error:
            self.first_fault = self.first_fault or error
            self.unanswered.append(record.number)
            return

        earlier = [turn for turn in exchange.turns if turn["role"] == "assistant"]
        for number, turn in enumerate(earlier, 1):
            self._add_answer(turn, record.number, number)
        numbered = enumerate(exchange.answers, len(earlier) + 1)
        found = [self._add_answer(answer, record.number, number) for number, answer in numbered]
        if not any(found):
            self.unanswered.append(record.number)
        elif any("not_text" in answer for answer in exchange.answers):
            self.partly_read.append(record.number)
        for loop in self._call_loops.find(exchange, record.number):
            self._add_loop(loop.line, loop.answer, "repeated call", loop.calls, 0)

    def _add_answer(self, answer: Message, line: int, number: int) -> bool:
        """Note an answer's words and its loop. Return whether it says anything."""
        parts = parts_of(answer)
        if not parts:
            return False
        words = " ".join(parts.values()).split()
        self.texts.append([self._words.setdefault(word, word) for word in words])
        if found := first_loop(answer):
            part, start = found
            self._add_loop(line, number, part, parts[part], start)
        return True

    def _add_loop(self, line: int, answer: int, part: str, text: str, start: int) -> None:
        where = {"line": line, "answer": answer, "part": part, "start": start}
        self.loops.setdefault((line, answer), where | {"text": text[start : start + _SHOWN]})


def run(args: Namespace) -> None:
    findings = _Findings()
    for record in read_log(args.file, exact=True):
        findings.add(record)
    if not findings.texts:
        raise findings.first_fault or InputError(_nothing_read(args.file, findings))
    loops = [findings.loops[place] for place in sorted(findings.loops)]
    shares = {f"seq-rep-{n}": seq_rep(findings.texts, n) for n in ORDERS}
    if args.json:
        _print_json(findings, shares, loops)
    else:
        _print_text(findings, shares, loops)
    _log_summary(findings)


def _nothing_read(file: Path, findings: _Findings) -> str:
    if findings.is_plain_text:
        return f"{file} holds no text, or none that is an answer"
    return (
        f"{file}: found no answer in {findings.records} of {findings.records} records, so nothing "
        "was checked; log each API's response whole, or put its text under 'completion'"
    )


def _print_json(
    findings: _Findings, shares: dict[str, float | None], loops: list[dict[str, Any]]
) -> None:
    report: dict[str, Any] = dict(shares)
    report["uniq-seq"] = uniq_seq(findings.texts)
    report["answers"] = len(findings.texts)
    report["loops"] = loops
    if not findings.is_plain_text:
        report["records"] = findings.records
        report["no-answer"] = len(findings.unanswered)
        report["no-answer-lines"] = sorted(findings.unanswered)
    print(json.dumps(report))


def _print_text(
    findings: _Findings, shares: dict[str, float | None], loops: list[dict[str, Any]]
) -> None:
    for name, share in shares.items():
        print(name, "n/a" if share is None else f"{share:.4f}", sep="\t")
    print("uniq-seq", uniq_seq(findings.texts), sep="\t")
    if not findings.is_plain_text:
        print("no-answer", len(findings.unanswered), sep="\t")
    for loop in loops:
        place = f"line {loop['line']}"
        if loop["answer"] > 1:
            place += f", answer {loop['answer']}"
        place += f", {loop['part']}, character {loop['start']}"
        print("loop", f"{place}: {one_line(loop['text']) or '(white space)'}", sep="\t")


def _log_summary(findings: _Findings) -> None:
    """Say how many answers loop, in one breath with how much could not be read."""
    if findings.first_fault:
        logger.warning("the first record that could not be read: %s", findings.first_fault)
    if findings.partly_read:
        lines = name_lines(findings.partly_read)
        logger.info("%s: the answer also has parts that are not text, and were not read", lines)
    summary = (
        f"{len(findings.loops)} of {len(findings.texts)} answers loop; "
        f"found no answer in {len(findings.unanswered)} of {findings.records} records"
    )
    if findings.unanswered:
        logger.warning("%s (%s)", summary, name_lines(sorted(findings.unanswered)))
    else:
        logger.info("%s", summary)
