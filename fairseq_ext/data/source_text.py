"""From running text in one language to three splits of distinct sentences."""

import hashlib
import logging
import random
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice, pairwise
from pathlib import Path

from tqdm import tqdm

from fairseq_ext.data.fragments import fragment
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line, count_lines, read_exact_lines
from fairseq_ext.runtime.text.sentences import TERMINATORS, Kept, Splitter
from fairseq_ext.runtime.text.spans import SpanFinder

logger = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")
_FEWEST, _MOST_HELD_OUT, _HELD_OUT_SHARE = 10, 500, 0.05
_FRAGMENT_SHARE = 0.12
_LONGEST = 500  # Characters. A longer sentence is halved, so that any teacher can read it.
_JUDGED_LINES, _WIDTHS, _FULL, _WRAPPED_SHARE = 2000, range(30, 133), 0.88, 0.6
_LONGEST_WRAPPED = 8  # The lines that a sentence of wrapped text has, on average.
_STOP = re.compile(rf"[.!?](?!\w)|[{TERMINATORS}]")
_END = re.compile(rf"[.!?{TERMINATORS}]\W*$")


def split_text(
    file: Path, lang: str, folder: Path, join_lines: bool | None = None
) -> dict[str, Path]:
    """Write `SPLIT.LANG` for each split. The training split also gets fragments of its own."""
    paths, seen = {split: folder / f"{split}.{lang}" for split in SPLITS}, _Seen()
    whole, total, count = folder / "sentences", 0, 0
    with whole.open("w", encoding="utf-8", newline="\n") as stream:
        for sentence in tqdm(_sentences(file, lang), "splitting", unit=" sentences"):
            total += 1
            if seen.is_new(sentence):
                count += 1
                stream.write(f"{sentence}\n")
    _check_count(file, count)

    draw, size = random.Random(1), min(max(int(_HELD_OUT_SHARE * count), 1), _MOST_HELD_OUT)
    held_out = {n: SPLITS[1 + i % 2] for i, n in enumerate(draw.sample(range(count), 2 * size))}
    fragments = 0
    with ExitStack() as stack:
        streams = {
            split: stack.enter_context(path.open("w", encoding="utf-8", newline="\n"))
            for split, path in paths.items()
        }
        for number, line in enumerate(read_exact_lines(whole)):
            streams[held_out.get(number, "train")].write(line)
            is_drawn = number not in held_out and draw.random() < _FRAGMENT_SHARE
            if is_drawn and (part := fragment(line, draw)) and seen.is_new(part):
                fragments += 1
                streams["train"].write(f"{part}\n")
    whole.unlink()
    logger.info(
        "%s has %d sentences and %d repeats; held out %d each for validation and test, and added "
        "%d fragments and headings",
        *(file, count, total - count, size, fragments),
    )
    return paths


def check_text_file(file: Path, lang: str, join_lines: bool | None = None) -> None:
    """Raise at once what `split_text` would."""
    count_lines(file)
    _check_count(file, len(list(islice(filter(_Seen().is_new, _sentences(file, lang)), _FEWEST))))


def _check_count(file: Path, count: int) -> None:
    if count < _FEWEST:
        raise InputError(
            f"{file} has {count} distinct sentences; a student needs many thousands, and at least "
            f"{_FEWEST} to try the commands"
        )


class _Seen:
    """It holds a short digest of each text, not the text."""

    def __init__(self) -> None:
        self._digests = set[int]()

    def is_new(self, text: str) -> bool:
        before = len(self._digests)
        digest = hashlib.blake2b(text.casefold().encode(), digest_size=7).digest()
        self._digests.add(int.from_bytes(digest, "big"))
        return len(self._digests) > before


def _sentences(file: Path, lang: str) -> Iterator[str]:
    """As `translate` would cut them."""
    finder = SpanFinder(lambda _: False)
    splitter = Splitter(finder, (lang, lang), by_sentence=True)

    def fitted(sentence: str) -> Iterator[str]:
        if len(sentence) > _LONGEST and (halves := splitter.halve(sentence)):
            yield from chain(fitted(halves[0]), fitted(halves[2]))
        else:
            yield sentence

    for text in _paragraphs(read_exact_lines(file)):
        for part in [text] if finder.is_plain(text) else splitter.split(text):
            if not isinstance(part, Kept):
                yield from filter(None, map(clean_line, fitted(part)))


def _paragraphs(lines: Iterable[str]) -> Iterator[str]:
    """Each line; but in text that was wrapped at some width, the lines that belong together."""
    rest = ("\t".join(map(clean_line, line.split("\t"))).strip() for line in lines)
    start = list(islice(rest, _JUDGED_LINES))
    width, parts = _wrapping_width(start), list[str]()
    for line, following in pairwise(chain(start, rest, [""])):
        parts.append(line)
        if not (width and _is_full(line, following, width)) or len(parts) == _JUDGED_LINES:
            is_spaced = unicodedata.east_asian_width(parts[0][-1:] or " ") not in "WF"
            yield (" " * is_spaced).join(parts)
            parts = []


def _is_full(line: str, following: str, width: int) -> bool:
    """Whether the next line's first word would hardly have fitted into this one."""
    return bool(line and following) and len(f"{line} {following.split()[0]}") > _FULL * width


def _wrapping_width(lines: list[str]) -> int | None:
    """Most lines of wrapped text are full, and end within a sentence that a later line ends."""
    pairs = [pair for pair in pairwise(lines) if all(pair)]
    if not pairs or len(_STOP.findall(" ".join(lines))) * _LONGEST_WRAPPED < len(pairs):
        return None
    width = sorted(len(line) for line, _ in pairs)[int(0.95 * len(pairs))]
    broken = sum(_is_full(*pair, width) and not _END.search(pair[0]) for pair in pairs)
    return width if width in _WIDTHS and broken > _WRAPPED_SHARE * len(pairs) else None
