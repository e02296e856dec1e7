"""Finding the answers of a log that loop, and measuring how much all its answers repeat."""

from dataclasses import dataclass
from pathlib import Path

from fairseq_ext.chat_logs.apis.streams import read_log
from fairseq_ext.chat_logs.exchanges import Exchange, read_exchange
from fairseq_ext.chat_logs.loops import CallLoopFinder, first_loop
from fairseq_ext.chat_logs.messages import Message, make_turn, parts_of
from fairseq_ext.chat_logs.records import Record
from fairseq_ext.errors import InputError
from fairseq_ext.repeats.ngrams import ORDERS, seq_rep, uniq_seq

_EXCERPT_LENGTH = 60  # Characters.


@dataclass(frozen=True)
class LoggedLoop:
    """Where an answer starts to loop. The fields are the keys of `repetition --json`."""

    line: int
    answer: int
    """Which turn of the assistant it is in its record, counted from 1."""
    part: str
    """`reasoning`, `content`, `tool calls`, or `repeated call` for a loop across turns."""
    start: int
    """The character of that part."""
    text: str
    """The first characters of the loop."""


@dataclass(frozen=True)
class RepetitionReport:
    """How much the answers of a log repeat, and how much of the log could be read."""

    seq_rep: dict[int, float | None]
    """The mean share of repeated n-grams of words, by n. It is None if no answer has n words."""
    uniq_seq: int
    """The number of distinct words."""
    answers: int
    loops: list[LoggedLoop]
    """At most one for each answer, in the order of the log."""
    records: int
    is_plain_text: bool
    unanswered_lines: list[int]
    partly_read_lines: list[int]
    """The lines whose answer has text, and also parts of an unknown kind."""
    first_error: InputError | None
    """What was wrong with the first record that could not be read."""


def measure_repetition(path: Path) -> RepetitionReport:
    """Read every turn of the assistant in a log, since a model may have written each.

    A record that cannot be read counts as one without an answer. Only a log without any answer
    raises an `InputError`.
    """
    tally = _Tally()
    for record in read_log(path, exact=True):
        tally.add_record(record)
    if tally.answer_words:
        return tally.report()
    if tally.first_error is not None:
        raise tally.first_error
    if tally.is_plain_text:
        raise InputError(f"{path} holds no text, or none that is an answer")
    raise InputError(
        f"{path}: found no answer in {tally.records} of {tally.records} records, so nothing "
        "was checked; log each API's response whole, or put its text under 'completion'"
    )


class _Tally:
    """What the records of a log have shown so far."""

    def __init__(self) -> None:
        self.answer_words: list[list[str]] = []
        self.records = 0
        self.is_plain_text = True
        self.first_error: InputError | None = None
        self._loops: dict[tuple[int, int], LoggedLoop] = {}  # By line and answer.
        self._unanswered_lines: list[int] = []
        self._partly_read_lines: list[int] = []
        self._vocabulary: dict[str, str] = {}  # So that each word is held once.
        self._call_loops = CallLoopFinder()

    def add_record(self, record: Record) -> None:
        self.records += 1
        line = record.number
        if isinstance(record.value, str):
            answer = make_turn("assistant", record.value)
            if not self._add_answer(answer, line, number=1):
                self._unanswered_lines.append(line)
            return

        self.is_plain_text = False
        try:
            exchange = read_exchange(record.value, record.place)
        except InputError as error:
            if self.first_error is None:
                self.first_error = error
            self._unanswered_lines.append(line)
        else:
            self._add_exchange(exchange, line)

    def _add_exchange(self, exchange: Exchange, line: int) -> None:
        earlier_answers = [turn for turn in exchange.turns if turn["role"] == "assistant"]
        for number, answer in enumerate(earlier_answers, 1):
            self._add_answer(answer, line, number)

        is_answered = False
        for number, answer in enumerate(exchange.answers, len(earlier_answers) + 1):
            if self._add_answer(answer, line, number):
                is_answered = True
        if not is_answered:
            self._unanswered_lines.append(line)
        elif any("not_text" in answer for answer in exchange.answers):
            self._partly_read_lines.append(line)

        for loop in self._call_loops.add_exchange(exchange, line):
            self._add_loop(loop.line, loop.answer, "repeated call", loop.calls, start=0)

    def _add_answer(self, answer: Message, line: int, number: int) -> bool:
        """Note an answer's words and its loop. Return whether it says anything."""
        parts = parts_of(answer)
        if not parts:
            return False
        words = " ".join(parts.values()).split()
        self.answer_words.append([self._vocabulary.setdefault(word, word) for word in words])
        loop = first_loop(answer)
        if loop is not None:
            self._add_loop(line, number, loop.part, parts[loop.part], loop.start)
        return True

    def _add_loop(self, line: int, answer: int, part: str, text: str, start: int) -> None:
        """Note a loop, unless its answer has one already."""
        excerpt = text[start : start + _EXCERPT_LENGTH]
        self._loops.setdefault((line, answer), LoggedLoop(line, answer, part, start, excerpt))

    def report(self) -> RepetitionReport:
        return RepetitionReport(
            seq_rep={n: seq_rep(self.answer_words, n) for n in ORDERS},
            uniq_seq=uniq_seq(self.answer_words),
            answers=len(self.answer_words),
            loops=[self._loops[place] for place in sorted(self._loops)],
            records=self.records,
            is_plain_text=self.is_plain_text,
            unanswered_lines=sorted(self._unanswered_lines),
            partly_read_lines=self._partly_read_lines,
            first_error=self.first_error,
        )
