"""Telling hard-wrapped prose from a list of lines, and joining its lines again.

Lines of like length prove nothing, since titles and captions have them too. In wrapped prose the
breaks also fall without regard to the text: sentences end within lines, paragraphs end in
punctuation, and a line starts and ends with words like any others.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise

from fairseq_ext.files.text import clean_line
from fairseq_ext.runtime.text.sentences import TERMINATORS
from fairseq_ext.runtime.text.words import find_words

_BLOCK = 1000
"""The lines that are judged together."""
_WIDTHS = range(30, 133)
_FULL = 0.88
"""The share of the width that a line and the next word must pass. `fmt` leaves lines short."""
_RAGGED = 0.6
_FEWEST_BREAKS = 8
_FEWEST_ENDS = 3
_BROKEN_SHARE = 0.6
"""The least share of lines that are full and end within a sentence."""
_RUN_ON_SHARE = 0.1
_LINES_A_SUBTITLE = 2
_LINES_A_SENTENCE = 10
"""The most that wrapped prose has, on average."""
_COMMON_SHARE = 0.3
"""The share of a text that its commonest words make up."""

_END = re.compile(rf"[.!?{TERMINATORS}။។]\W*$")
# Headlines have question marks and ellipses within them, so only full stops are evidence.
_OTHER_STOPS = "。।۔።։။។"
_CLOSERS = "\"'”’»)」"
_INNER_STOP = re.compile(rf"(?:[^\s.]{{2}}\.[{_CLOSERS}]*\s|[{_OTHER_STOPS}])\W{{0,9}}(\w)")
_FINAL_STOP = re.compile(rf"(?<!\.)[.{_OTHER_STOPS}][{_CLOSERS}]*$")
_BULLET = re.compile(r"\s*[-*+•]\s")
_CONJUNCTIONS = ("and", "or", "und", "oder", "bzw.", "og", "och", "eller", "en", "of", "ja", "és")
"""A hyphen before one of these keeps its space, as in `pre- and post-war`."""


class LineJoiner:
    """Joins lines always, never, or with `None` where they are clearly hard-wrapped."""

    def __init__(self, join_lines: bool | None) -> None:
        self._join_lines = join_lines
        self.joined = 0
        """The lines so far that were joined to the one before."""
        self.doubtful = 0
        """The lines so far that had the shape of wrapped text, but not its other signs."""

    def paragraphs(self, lines: Iterable[str]) -> Iterator[str]:
        """Yield each line, or each run of lines that belong together, with clean white space."""
        previous: list[str] = []
        for block in _blocks(lines):
            # A short last block says too little by itself.
            sample = block if len(block) >= _BLOCK else previous[len(block) :] + block
            for run in self._runs(block, sample):
                self.joined += len(run) - 1
                yield _join(run)
            previous = block

    def _runs(self, block: list[str], sample: list[str]) -> Iterable[list[str]]:
        """Group a block's lines into those that are to be joined."""
        if self._join_lines:
            return (run for lines in _between_blanks(block) for run in _part_paragraph(lines, 0))
        if self._join_lines is None:
            width = _wrapping_width(sample)
            if width and _reads_as_prose(sample, width):
                return _wrapped_runs(block, width)
            if width or _often_runs_on(block):
                self.doubtful += sum(map(bool, block))
        return [[line] for line in block if line]


def _blocks(lines: Iterable[str]) -> Iterator[list[str]]:
    """Yield lists of lines, each of which ends with a paragraph or sentence if one is near."""
    rest = (line.rstrip() for line in lines)
    while block := list(islice(rest, _BLOCK)):
        for line in islice(rest, _BLOCK):
            block.append(line)
            if not line or _ends_sentence(line):
                break
        yield block


def _between_blanks(lines: list[str]) -> Iterator[list[str]]:
    return (list(group) for is_filled, group in groupby(lines, bool) if is_filled)


def _wrapping_width(lines: list[str]) -> int | None:
    """The width at which most lines are full and end within a sentence, if there is one."""
    pairs = [pair for pair in pairwise(lines) if all(pair)]
    if len(pairs) < _FEWEST_BREAKS:
        return None
    lengths = sorted(len(line) for line, _ in pairs)
    width = lengths[int(0.95 * len(lengths))]
    if width not in _WIDTHS:
        return None
    is_wrapped = len(_breaks(lines, width)) > _BROKEN_SHARE * len(pairs)
    return width if is_wrapped else None


def _often_runs_on(lines: list[str]) -> bool:
    """Whether many a sentence seems to go on in the next line, as in text of several widths."""
    pairs = [pair for pair in pairwise(lines) if all(pair)]
    runs_on = (
        not _is_closed(line) and _is_small(following.lstrip()[0]) for line, following in pairs
    )
    return len(pairs) >= _FEWEST_BREAKS and _share(runs_on) > _RUN_ON_SHARE


def _breaks(lines: list[str], width: int) -> list[tuple[str, str]]:
    """Each full line that ends within a sentence, with the line after it."""
    return [
        (line, following)
        for line, following in pairwise(lines)
        if line and following and not _ends_sentence(line) and _is_full(line, following, width)
    ]


def _is_full(line: str, following: str, width: int) -> bool:
    """Whether the next line's first word would hardly have fitted into this one."""
    word = following.split(maxsplit=1)[0]
    return len(line) + 1 + len(word) > _FULL * width


def _reads_as_prose(lines: list[str], width: int) -> bool:
    """Whether the lines were broken without regard to their text."""
    breaks = _breaks(lines, width)
    return (
        _has_running_sentences(lines, width)
        and _closes_paragraphs(lines, width)
        and _starts_with_any_word(breaks)
        and _ends_with_any_word(breaks)
    )


def _has_running_sentences(lines: list[str], width: int) -> bool:
    """Whether many sentences end within lines or end long paragraphs, and few end a full line."""
    running = _count_inner_stops(lines)
    for paragraph in _between_blanks(lines):
        if len(paragraph) > _LINES_A_SUBTITLE and _is_closed(paragraph[-1]):
            running += 1
    at_line_ends = sum(
        _ends_sentence(line) and _is_full(line, following, width)
        for line, following in pairwise(lines)
        if line and following
    )
    filled = sum(map(bool, lines))
    return running * _LINES_A_SENTENCE >= filled and running >= 2 * at_line_ends


def _closes_paragraphs(lines: list[str], width: int) -> bool:
    """Whether most of what would be joined ends in punctuation, as titles do not."""
    stopped = [line for line in lines if _FINAL_STOP.search(line[-8:])]
    if len(stopped) < _FEWEST_ENDS:
        return False
    runs = (
        run for paragraph in _between_blanks(lines) for run in _part_paragraph(paragraph, width)
    )
    return _share(_is_closed(run[-1]) for run in runs if len(run) > 1) >= _BROKEN_SHARE


def _starts_with_any_word(breaks: list[tuple[str, str]]) -> bool:
    """Whether a line that goes on starts in small letters about as often as any word does."""
    rows = [following.split() for _, following in breaks]
    usual = _share(_is_small(word[0]) for row in rows for word in row)
    at_starts = _share(_is_small(row[0][0]) for row in rows)
    return at_starts >= 0.8 * usual - 0.1  # A script without capitals has a few Latin words.


def _ends_with_any_word(breaks: list[tuple[str, str]]) -> bool:
    """Whether lines often end in the commonest words, such as `the`, as no title does."""
    rows = [_words(line) for line, _ in breaks]
    counts = Counter(word for row in rows for word in row[:-1])
    common = set()
    wanted = _COMMON_SHARE * counts.total()
    for word, count in counts.most_common():
        common.add(word)
        wanted -= count
        if wanted <= 0:
            break
    return _share(row[-1] in common for row in rows if row) >= _COMMON_SHARE / 3


def _wrapped_runs(block: list[str], width: int) -> Iterator[list[str]]:
    """Group the lines of wrapped prose. Those of a list within it stay apart."""
    for paragraph in _between_blanks(block):
        is_list = _is_list(paragraph)
        for run in _part_paragraph(paragraph, width):
            if is_list or _is_list(run):
                yield from ([line] for line in run)
            else:
                yield run


def _part_paragraph(paragraph: list[str], width: int) -> Iterator[list[str]]:
    """Part a paragraph after each line that does not go on, and before each bullet."""
    run = paragraph[:1]
    for line, following in pairwise(paragraph):
        if _BULLET.match(following) or not _goes_on(line, following, width):
            yield run
            run = []
        run.append(following)
    yield run


def _goes_on(line: str, following: str, width: int) -> bool:
    """Whether a line of wrapped text is full, or nearly so and plainly within a sentence."""
    if _is_full(line, following, width):
        return True
    is_within_sentence = not _is_closed(line) and _is_small(following.lstrip()[0])
    return is_within_sentence and len(line) > _RAGGED * width


def _is_list(lines: list[str]) -> bool:
    """Whether lines show no sign that a sentence runs from one of them into the next."""
    if any(_is_small(line.lstrip()[0]) for line in lines[1:]):
        return False
    ends = [_ends_sentence(line) for line in lines]
    is_one_sentence = ends[-1] and not any(ends[:-1]) and len(lines) <= 2 * _LINES_A_SENTENCE
    has_few_stops = _count_inner_stops(lines) * _LINES_A_SENTENCE < len(lines)
    return has_few_stops and not is_one_sentence


def _join(run: list[str]) -> str:
    """Join lines, with a space wherever the wrapping has taken one away. Tabs stay."""
    lines = ["\t".join(map(clean_line, line.split("\t"))).strip() for line in run]
    parts = lines[:1]
    for line, following in pairwise(lines):
        if _had_space(line, following):
            parts.append(" ")
        parts.append(following)
    return "".join(parts)


def _had_space(line: str, following: str) -> bool:
    if line.endswith("-") and line[-2:-1].isalnum():
        return following.split(maxsplit=1)[0] in _CONJUNCTIONS
    edges = (line[-1], following[0])
    if any(unicodedata.name(edge, "").startswith("HANGUL") for edge in edges):
        return True
    return not any(map(_is_chinese_or_japanese, edges))


def _is_chinese_or_japanese(character: str) -> bool:
    is_wide = unicodedata.east_asian_width(character) in ("W", "F")
    return is_wide and unicodedata.category(character) != "So"  # Emoji are wide too.


def _ends_sentence(line: str) -> bool:
    return _END.search(line[-8:]) is not None


def _is_closed(line: str) -> bool:
    return _ends_sentence(line) or line.endswith((":", ";"))


def _is_small(character: str) -> bool:
    """Whether a sentence would start with another form of this letter, unlike in Georgian."""
    return character != character.title()


def _count_inner_stops(lines: list[str]) -> int:
    starts = (start for line in lines for start in _INNER_STOP.findall(line))
    return sum(not _is_small(start) for start in starts)


def _words(line: str) -> list[str]:
    return [line[start:end] for start, end in find_words(line) if line[start].isalnum()]


def _share(tests: Iterable[bool]) -> float:
    """The share of the tests that hold, or 0 of none."""
    results = list(tests)
    return sum(results) / max(len(results), 1)
