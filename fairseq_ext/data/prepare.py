"""From raw text to a prepared folder."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from fairseq_ext.data.encoders import Encoder
from fairseq_ext.data.folder import (
    EXTRA,
    ORDER_TRUSTED,
    PreparedFolder,
    dataset_name,
    reference_path,
)
from fairseq_ext.data.manifest import Manifest
from fairseq_ext.data.new_vocabulary import (
    Encoders,
    TrainingText,
    VocabularyOptions,
    write_vocabulary,
)
from fairseq_ext.data.order import check_corpus_order
from fairseq_ext.data.screening import Drops, Screening
from fairseq_ext.data.source_text import split_text
from fairseq_ext.data.storage import Row, write_rows
from fairseq_ext.data.vocabularies import digest_dictionary
from fairseq_ext.errors import InputError
from fairseq_ext.files.display import name_lines
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import LineCount, find_text, read_lines
from fairseq_ext.tokenization.languages import check_direction
from fairseq_ext.tokenization.special_ids import EOS

logger = logging.getLogger(__name__)


class RawCorpus(NamedTuple):
    """The text that a folder is made from, and what the user has said about it."""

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
    """The text of one split."""

    name: str
    source_file: Path
    target_file: Path | None = None
    cut_from: Path | None = None
    """The user's file of running text, if the split was cut from one."""
    size: int = 0
    """The number of lines that count. `_check_split` sets it."""
    drops: Drops | None = None
    """The targets to drop, if they are a teacher's. `_check_split` sets it."""

    @property
    def is_held_out(self) -> bool:
        return self.name not in ("train", EXTRA)

    def sources(self) -> Iterator[str]:
        return islice(read_lines(self.source_file), self.size)

    def targets(self) -> Iterator[str]:
        assert self.target_file is not None
        return islice(read_lines(self.target_file), self.size)

    def kept_targets(self) -> Iterator[str]:
        """Yield the targets, with a blank for each that is dropped."""
        if self.drops:
            return self.drops.blank_lines(self.targets())
        return self.targets()


def prepare(
    languages: tuple[str, str], corpus: RawCorpus, vocabulary: VocabularyOptions, out: Path
) -> None:
    """Encode each split into the new folder `out`, line for line."""
    source_lang, target_lang = languages
    check_direction(source_lang, target_lang)
    vocabulary.check()
    splits = _find_splits(corpus, source_lang, target_lang)
    text = find_text(corpus.text) if corpus.text else None

    with new_folder(out) as draft, TemporaryDirectory(dir=draft) as scratch:
        if text:
            files = split_text(text, source_lang, Path(scratch), join_lines=corpus.join_lines)
            cut_splits = {name: _Split(name, file, cut_from=text) for name, file in files.items()}
            splits = cut_splits | splits
        for split in splits.values():
            _check_split(split, corpus)
        leaks = _find_leaks(splits)

        train = splits["train"]
        training_text = TrainingText(train.sources, train.kept_targets, train.size)
        encoders = write_vocabulary(vocabulary, draft, languages, training_text)
        digests = {
            source_lang: digest_dictionary(encoders.source.dictionary),
            target_lang: digest_dictionary(encoders.target.dictionary),
        }
        Manifest(source_lang, target_lang, digests).write(draft)
        for split in splits.values():
            _write_split(split, encoders, languages, leaks, draft)
        if corpus.trust_order:
            (draft / ORDER_TRUSTED).touch()

    line_counts = {name: split.size for name, split in splits.items()}
    symbol_counts = [len(encoder.dictionary) for encoder in encoders]
    logger.info("wrote %s: %s lines, %s symbols", out, line_counts, symbol_counts)


def _find_splits(corpus: RawCorpus, source_lang: str, target_lang: str) -> dict[str, _Split]:
    """Find the files of the splits that the user has given line for line."""
    splits = {}
    for name, prefix in corpus.prefixes.items():
        source_file = find_text(Path(f"{prefix}.{source_lang}"))
        target_file = find_text(Path(f"{prefix}.{target_lang}"))
        splits[name] = _Split(name, source_file, target_file)
    if corpus.extra:
        splits[EXTRA] = _Split(EXTRA, find_text(corpus.extra))
    return splits


def _check_split(split: _Split, corpus: RawCorpus) -> None:
    """Check that a split's sides match line for line, and set its size and the targets to drop.

    Blank lines at the end of a file do not count, unless the other side has text there.
    """
    source_lengths = _line_lengths(split.source_file)
    if split.target_file is None:
        split.size = _count_lines(source_lengths, split.source_file).filled
        return

    target_lengths = _line_lengths(split.target_file)
    source_count = _count_lines(source_lengths, split.source_file)
    target_count = _count_lines(target_lengths, split.target_file)
    split.size = max(source_count.filled, target_count.filled)
    if not (source_count.fits(split.size) and target_count.fits(split.size)):
        raise InputError(
            f"{split.source_file} has {source_count} but {split.target_file} has {target_count}; "
            "they must match"
        )
    source_lengths = source_lengths[: split.size]
    target_lengths = target_lengths[: split.size]

    if corpus.screening:
        pairs = zip(count(), split.sources(), split.targets())
        drops = corpus.screening.find_drops(tqdm(pairs, "checking", split.size, unit=" lines"))
        drops.check(split.target_file)
        drops.report(split.target_file)
        target_lengths[list(drops.faults)] = 0
        split.drops = drops
    if not corpus.trust_order:
        check_corpus_order(source_lengths, target_lengths, split.target_file)


def _line_lengths(file: Path) -> np.ndarray:
    return np.fromiter(map(len, read_lines(file)), np.int32)


def _count_lines(lengths: np.ndarray, file: Path) -> LineCount:
    """Count a file's lines from their lengths, and refuse one that has no text."""
    without_final_blanks = np.trim_zeros(lengths, trim="b")
    if len(without_final_blanks) == 0:
        raise InputError(f"{file} is empty")
    return LineCount(total=len(lengths), filled=len(without_final_blanks))


def _find_leaks(splits: dict[str, _Split]) -> set[int]:
    """Find the numbers, counted from 1, of the extra lines that are also held-out sources.

    A student that had learnt those would score too well.
    """
    if EXTRA not in splits:
        return set()
    held_out: set[str] = set()
    for split in splits.values():
        if split.is_held_out:
            held_out.update(line.casefold() for line in split.sources() if line)

    extra = splits[EXTRA]
    numbered = enumerate(extra.sources(), 1)
    leaks = [number for number, line in numbered if line.casefold() in held_out]
    if leaks:
        logger.info(
            "dropped %d validation or test sources from %s, at %s",
            len(leaks),
            extra.source_file,
            name_lines(leaks),
        )
    return set(leaks)


def _write_split(
    split: _Split, encoders: Encoders, languages: tuple[str, str], leaks: set[int], folder: Path
) -> None:
    """Write a split's datasets, and for a held-out one a copy of its text too."""
    source_lang, target_lang = languages
    source_rows = _encode_sources(split, encoders.source)
    if split.name == EXTRA:
        source_rows = _empty_leaks(source_rows, leaks)
    source_prefix = folder / dataset_name(split.name, languages, source_lang)
    write_rows(source_prefix, source_rows, len(encoders.source.dictionary))
    if split.is_held_out:
        _write_text(split.sources(), reference_path(folder, split.name, source_lang))
    if split.target_file is None:
        return

    lines = tqdm(split.targets(), f"{split.name} targets", split.size, unit=" lines")
    strict = split.name == "train"
    target_rows = encoders.target.encode_targets(lines, split.target_file, strict)
    if split.drops:
        kept_rows = split.drops.empty_rows(target_rows)
        origin = f"text from {split.target_file.name}"
        PreparedFolder(folder).store_distilled(split.name, kept_rows, origin)
    else:
        target_prefix = folder / dataset_name(split.name, languages, target_lang)
        write_rows(target_prefix, target_rows, len(encoders.target.dictionary))
    if split.is_held_out:
        _write_text(split.kept_targets(), reference_path(folder, split.name, target_lang))


def _encode_sources(split: _Split, encoder: Encoder) -> Iterator[Row]:
    lines = tqdm(split.sources(), f"{split.name} sources", split.size, unit=" lines")
    strict = split.name == "train"
    if split.cut_from:
        return encoder.encode_lone_sources(lines, split.cut_from, strict)
    targets = split.targets() if split.target_file else None
    return encoder.encode_paired_sources(lines, targets, split.source_file, strict)


def _empty_leaks(rows: Iterable[Row], leaks: set[int]) -> Iterator[Row]:
    """Pass rows on, with an empty one for each leak, so that the others keep their numbers."""
    for number, row in enumerate(rows, 1):
        yield [EOS] if number in leaks else row


def _write_text(lines: Iterable[str], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(f"{line}\n" for line in lines)
