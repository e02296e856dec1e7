"""Which of a teacher's translations to drop, and when they are so many that the work must stop.

Every way into a folder's distilled targets comes through here. A dropped translation is stored
empty, so that the other lines keep their numbers, and all that reads the targets leaves it out.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fairseq_ext.data.storage import Row
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import evenly_spaced
from fairseq_ext.files.display import name_lines
from fairseq_ext.runtime.text.faults import Fault, find_fault
from fairseq_ext.tokenization.special_ids import EOS

logger = logging.getLogger(__name__)

MAX_DROPPED = 0.2
_FEW_DROPPED = 4
"""So many dropped lines may be chance, whatever their share."""
_TRIAL_LINES = 200
_LONGEST_UNTRIED = 1000
"""A text of up to so many lines is translated without a trial."""

Pair = tuple[int, str, str]
"""A line's number, counted from 0, its source and its translation."""


@dataclass
class Drops:
    """The lines of one text whose translations are dropped."""

    faults: dict[int, Fault]
    """What is wrong with each, by its number counted from 0."""
    judged: int
    """The number of sources that are not blank."""
    max_share: float

    def lines_with(self, fault: Fault) -> list[int]:
        """List the numbers of the lines that have this fault, counted from 1 for a message."""
        return [line + 1 for line, found in self.faults.items() if found is fault]

    @property
    def are_too_many(self) -> bool:
        """Whether more than the allowed share is dropped.

        A few lines of a short text prove nothing, unless they are all that it has.
        """
        dropped = len(self.faults)
        if dropped <= self.max_share * self.judged:
            return False
        return dropped > _FEW_DROPPED or dropped == self.judged

    def check(self, place: object) -> None:
        """Stop if too many lines are dropped. `place` names the translations."""
        if not self.are_too_many:
            return
        findings = [self._describe(fault) for fault in Fault if self.lines_with(fault)]
        remedy = "give --max-dropped 1 to go on with the rest"
        if self.lines_with(Fault.COPY):
            remedy += ", or --keep-copies if the teacher's job is close to copying"
        raise InputError(
            f"{place} {'; it '.join(findings)}. That is over {self.max_share:.0%} to drop, so "
            f"check the teacher and the languages; or {remedy}"
        )

    def report(self, place: object, why_blank: str = "") -> None:
        """Count and name the dropped lines, in a warning for each kind of fault."""
        for fault in Fault:
            if not self.lines_with(fault):
                continue
            finding = self._describe(fault)
            if why_blank and fault is Fault.BLANK:
                finding += f": {why_blank}"
            logger.warning("%s %s; training leaves those out, and so do scores", place, finding)

    def _describe(self, fault: Fault) -> str:
        lines = self.lines_with(fault)
        return f"{fault.value} for {len(lines)} of {self.judged} sources, at {name_lines(lines)}"

    def empty_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Pass on the tokens of all lines, with end-of-sentence alone for a dropped one."""
        for line, row in enumerate(rows):
            yield [EOS] if line in self.faults else row

    def blank_lines(self, lines: Iterable[str]) -> Iterator[str]:
        """Pass on the text of all lines, with a blank for a dropped one."""
        for line, text in enumerate(lines):
            yield "" if line in self.faults else text


@dataclass(frozen=True)
class Screening:
    """The user's choices of which translations are dropped, and of how many may be."""

    keep_copies: bool = False
    max_dropped: float = MAX_DROPPED
    """The share of a text's translations that may be dropped."""

    def find_drops(self, pairs: Iterable[Pair]) -> Drops:
        """Find the translations that are blank, loop or copy their sources."""
        faults = {}
        judged = 0
        for line, source, translation in pairs:
            if not source.strip():
                continue
            judged += 1
            fault = find_fault(source, translation, self.keep_copies)
            if fault:
                faults[line] = fault
        return Drops(faults, judged, self.max_dropped)

    def trial_lines(self, total: int) -> list[int]:
        """Choose the lines to translate first, so that a bad teacher stops in minutes, not hours.

        They are evenly spaced, since a text's start may be unlike the rest. A short text has none.
        """
        if total <= _LONGEST_UNTRIED or self.max_dropped >= 1:
            return []
        return evenly_spaced(total, _TRIAL_LINES)
