"""`fairseq-ext repetition`. It imports neither torch nor fairseq."""

import json
import logging
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from fairseq_ext.chat_logs.repetition import LoggedLoop, RepetitionReport, measure_repetition
from fairseq_ext.files.display import name_lines, one_line

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="LOG", help="a log of answers, or one text a line; - reads stdin"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    report = measure_repetition(args.file)
    if args.json:
        _print_json(report)
    else:
        _print_text(report)
    _log_summary(report)


def _print_json(report: RepetitionReport) -> None:
    fields: dict[str, object] = {f"seq-rep-{n}": share for n, share in report.seq_rep.items()}
    fields["uniq-seq"] = report.uniq_seq
    fields["answers"] = report.answers
    fields["loops"] = [asdict(loop) for loop in report.loops]
    if not report.is_plain_text:
        fields["records"] = report.records
        fields["no-answer"] = len(report.unanswered_lines)
        fields["no-answer-lines"] = report.unanswered_lines
    print(json.dumps(fields))


def _print_text(report: RepetitionReport) -> None:
    for n, share in report.seq_rep.items():
        shown = "n/a" if share is None else f"{share:.4f}"
        print(f"seq-rep-{n}", shown, sep="\t")
    print("uniq-seq", report.uniq_seq, sep="\t")
    if not report.is_plain_text:
        print("no-answer", len(report.unanswered_lines), sep="\t")
    for loop in report.loops:
        print("loop", _describe_loop(loop), sep="\t")


def _describe_loop(loop: LoggedLoop) -> str:
    place = f"line {loop.line}"
    if loop.answer > 1:
        place += f", answer {loop.answer}"
    excerpt = one_line(loop.text) or "(white space)"
    return f"{place}, {loop.part}, character {loop.start}: {excerpt}"


def _log_summary(report: RepetitionReport) -> None:
    """Say how many answers loop, in one breath with how much could not be read."""
    if report.first_error is not None:
        logger.warning("the first record that could not be read: %s", report.first_error)
    if report.partly_read_lines:
        lines = name_lines(report.partly_read_lines)
        logger.info("%s: the answer also has parts that are not text, and were not read", lines)
    summary = (
        f"{len(report.loops)} of {report.answers} answers loop; "
        f"found no answer in {len(report.unanswered_lines)} of {report.records} records"
    )
    if report.unanswered_lines:
        logger.warning("%s (%s)", summary, name_lines(report.unanswered_lines))
    else:
        logger.info("%s", summary)
