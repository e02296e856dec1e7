"""From raw text to a prepared folder."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from fairseq_ext.data.dictionaries import digest_dictionary
from fairseq_ext.data.encoding import Side, Vocabulary
from fairseq_ext.data.folder import EXTRA, ORDER_TRUSTED, PreparedFolder, reference_path
from fairseq_ext.data.manifest import Manifest
from fairseq_ext.data.order import check_corpus_order
from fairseq_ext.data.screening import Drops, Screening
from fairseq_ext.data.source_text import split_text
from fairseq_ext.data.storage import Row, write_rows
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import Extent, find_text, name_lines, read_lines
from fairseq_ext.tokenization.languages import check_direction
from fairseq_ext.tokenization.special_ids import EOS

logger = logging.getLogger(__name__)


class Corpus(NamedTuple):
    prefixes: dict[str, str]
    """For each split of pairs, the name of its two files without their languages."""
    text: Path | None = None
    """In their place, source text that is not yet split."""
    extra: Path | None = None
    """More source text. It adds nothing to the vocabulary, since the teacher never sees it."""
    screening: Screening | None = None
    """Given if the pairs' targets are a teacher's, of which some may have to be dropped."""
    trust_order: bool = False
    join_lines: bool | None = None
    """Whether `text` is wrapped, if the user has said so."""


@dataclass
class _Split:
    """The text of one split, once it has passed its checks."""

    name: str
    files: list[Path]
    """That of the sources, and that of the targets if there are any."""
    size: int
    drops: Drops | None = None
    """Given if the targets are a teacher's."""

    def lines(self, side: int) -> Iterator[str]:
        """The text of a side, which is 0 for the sources and 1 for the targets."""
        return islice(read_lines(self.files[side]), self.size)

    def kept_lines(self, side: int) -> Iterator[str]:
        """The text of a side, with a blank for each target that is dropped."""
        if side == 1 and self.drops:
            return self.drops.blank_lines(self.lines(side))
        return self.lines(side)


def prepare(languages: tuple[str, str], corpus: Corpus, vocabulary: Vocabulary, out: Path) -> None:
    """Encode each split into the new folder `out`, line for line."""
    check_direction(*languages)
    vocabulary.check()
    files = {
        split: [find_text(Path(f"{prefix}.{lang}")) for lang in languages]
        for split, prefix in corpus.prefixes.items()
    }
    if corpus.extra:
        files[EXTRA] = [find_text(corpus.extra)]
    text = corpus.text and find_text(corpus.text)

    with new_folder(out) as draft, TemporaryDirectory(dir=draft) as scratch:
        if text:
            parts = split_text(text, languages[0], Path(scratch), join_lines=corpus.join_lines)
            files = {name: [file] for name, file in parts.items()} | files
        splits = {name: _checked_split(name, own, corpus) for name, own in files.items()}
        leaks = _leaks(files) if corpus.extra else set()

        def training_lines(step: str, sides: tuple[int, ...]) -> Iterator[str]:
            train = splits["train"]
            lines = chain.from_iterable(map(train.kept_lines, sides))
            return iter(tqdm(lines, step, len(sides) * train.size, unit=" lines"))

        sides = vocabulary.write(draft, languages, training_lines)
        digests = (digest_dictionary(side.dictionary) for side in sides)
        Manifest(*languages, dict(zip(languages, digests, strict=True))).write(draft)
        for split in splits.values():
            if split.name == EXTRA:
                rows = _encode_sources(split, sides[0], None)
                rows = ([EOS] if n in leaks else row for n, row in enumerate(rows, 1))
            else:
                rows = _encode_sources(split, sides[0], text)
            write_rows(draft / _dataset(split, languages, 0), rows, len(sides[0].dictionary))
            if len(split.files) > 1:
                _write_targets(split, sides[1], languages, draft)
            if split.name not in ("train", EXTRA):
                for side in range(len(split.files)):
                    copy = reference_path(draft, split.name, languages[side])
                    _keep_text(split.kept_lines(side), copy)
        if corpus.trust_order:
            (draft / ORDER_TRUSTED).touch()
    counts = {name: split.size for name, split in splits.items()}
    logger.info("wrote %s: %s lines, %s symbols", out, counts, [len(s.dictionary) for s in sides])


def _checked_split(name: str, files: list[Path], corpus: Corpus) -> _Split:
    """Check that a split's sides match line for line, and find the targets to drop."""
    lengths = _line_lengths(files)
    split = _Split(name, files, len(lengths[0]))
    if len(files) == 1:
        return split
    if corpus.screening:
        pairs = zip(count(), split.lines(0), split.lines(1))
        split.drops = corpus.screening.judge(tqdm(pairs, "checking", split.size, unit=" lines"))
        split.drops.check(files[1])
        split.drops.report(files[1])
        lengths[1][list(split.drops.faults)] = 0
    if not corpus.trust_order:
        check_corpus_order(lengths[0], lengths[1], files[1])
    return split


def _line_lengths(files: list[Path]) -> list[np.ndarray]:
    """Measure each file's lines, of which all must have the same number.

    Blank lines at the end do not count, unless the other side has text there.
    """
    lengths = [np.fromiter(map(len, read_lines(file)), np.int32) for file in files]
    extents = [Extent(len(own), len(np.trim_zeros(own, "b"))) for own in lengths]
    for file, extent in zip(files, extents, strict=True):
        if not extent.filled:
            raise InputError(f"{file} is empty")
    size = max(extent.filled for extent in extents)
    if not all(extent.fits(size) for extent in extents):
        raise InputError(
            f"{files[0]} has {extents[0]} but {files[1]} has {extents[1]}; they must match"
        )
    return [own[:size] for own in lengths]


def _dataset(split: _Split, languages: tuple[str, str], side: int) -> str:
    return f"{split.name}.{'-'.join(languages)}.{languages[side]}"


def _encode_sources(split: _Split, side: Side, text: Path | None) -> Iterator[Row]:
    """`text` is the user's file, if the split was cut from one of source text alone."""
    lines = tqdm(split.lines(0), f"{split.name} sources", split.size, unit=" lines")
    return side.encode(
        lines,
        text or split.files[0],
        strict=split.name == "train",
        is_target=False,
        targets=split.lines(1) if len(split.files) > 1 else None,
        is_alone=text is not None,
    )


def _write_targets(split: _Split, side: Side, languages: tuple[str, str], folder: Path) -> None:
    file = split.files[1]
    lines = tqdm(split.lines(1), f"{split.name} targets", split.size, unit=" lines")
    rows = side.encode(lines, file, strict=split.name == "train", is_target=True)
    if split.drops:
        kept = split.drops.empty_rows(rows)
        PreparedFolder(folder).store_distilled(split.name, kept, f"text from {file.name}")
    else:
        write_rows(folder / _dataset(split, languages, 1), rows, len(side.dictionary))


def _leaks(files: dict[str, list[Path]]) -> set[int]:
    """The extra lines that are held-out sources, on which a student would then score too well.

    They are stored empty, so that the others keep their numbers.
    """
    sources = (files[split][0] for split in files.keys() - {"train", EXTRA})
    held_out = {line.casefold() for file in sources for line in read_lines(file)} - {""}
    (extra,) = files[EXTRA]
    found = [n for n, line in enumerate(read_lines(extra), 1) if line.casefold() in held_out]
    if found:
        message = "dropped %d validation or test sources from %s, at %s"
        logger.info(message, len(found), extra, name_lines(found))
    return set(found)


def _keep_text(lines: Iterable[str], copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    with copy.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(f"{line}\n" for line in lines)
