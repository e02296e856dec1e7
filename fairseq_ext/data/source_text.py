"""From running text in one language to three splits of distinct sentences."""

import hashlib
import logging
import random
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

from tqdm import tqdm

from fairseq_ext.data.fragments import fragment
from fairseq_ext.data.wrapped_lines import LineJoiner
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line, count_lines, read_exact_lines
from fairseq_ext.runtime.text.sentences import Kept, Splitter
from fairseq_ext.runtime.text.spans import SpanFinder

logger = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")
_FEWEST = 10
_MOST_HELD_OUT = 500
_HELD_OUT_SHARE = 0.05
_FRAGMENT_SHARE = 0.12
_LONGEST = 500  # Characters. A longer sentence is halved, so that any teacher can read it.


def split_text(
    file: Path, lang: str, folder: Path, join_lines: bool | None = None
) -> dict[str, Path]:
    """Write `SPLIT.LANG` for each split. The training split also gets fragments of its own.

    Without `join_lines`, lines are joined only where the text is clearly hard-wrapped.
    """
    joiner = LineJoiner(join_lines)
    paths = {split: folder / f"{split}.{lang}" for split in SPLITS}
    seen = _Seen()
    whole = folder / "sentences"
    total = 0
    count = 0
    with whole.open("w", encoding="utf-8", newline="\n") as stream:
        for sentence in tqdm(_sentences(file, lang, joiner), "splitting", unit=" sentences"):
            total += 1
            if seen.is_new(sentence):
                count += 1
                stream.write(f"{sentence}\n")
    _check_count(file, count)
    _report_joins(file, joiner)

    draw = random.Random(1)
    size = min(max(int(_HELD_OUT_SHARE * count), 1), _MOST_HELD_OUT)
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


def check_text_file(file: Path, lang: str, join_lines: bool | None = None) -> list[str]:
    """Raise at once what `split_text` would, and return the file's first few distinct sentences."""
    count_lines(file)
    distinct = filter(_Seen().is_new, _sentences(file, lang, LineJoiner(join_lines)))
    first = list(islice(distinct, _FEWEST))
    _check_count(file, len(first))
    return first


def _report_joins(file: Path, joiner: LineJoiner) -> None:
    if joiner.joined:
        logger.info(
            "joined %d wrapped lines of %s to the line before; --no-join-lines keeps them apart",
            joiner.joined,
            file,
        )
    if joiner.doubtful:
        logger.info(
            "kept %d lines of %s apart that may belong together; if they are wrapped prose, give "
            "--join-lines",
            joiner.doubtful,
            file,
        )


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


def _sentences(file: Path, lang: str, joiner: LineJoiner) -> Iterator[str]:
    """Yield the sentences of a file, as `translate` would cut them."""
    finder = SpanFinder(lambda _: False, lang)
    splitter = Splitter(finder, (lang, lang), by_sentence=True)

    def fitted(sentence: str) -> Iterator[str]:
        if len(sentence) > _LONGEST and (halves := splitter.halve(sentence)):
            yield from chain(fitted(halves[0]), fitted(halves[2]))
        else:
            yield sentence

    for text in joiner.paragraphs(read_exact_lines(file)):
        for part in [text] if finder.is_plain(text) else splitter.split(text):
            if not isinstance(part, Kept):
                yield from filter(None, map(clean_line, fitted(part)))
