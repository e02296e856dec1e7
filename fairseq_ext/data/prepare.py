"""From raw text to a prepared folder."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tqdm import tqdm

from fairseq_ext.data.dictionaries import digest_dictionary
from fairseq_ext.data.encoding import Vocabulary
from fairseq_ext.data.folder import EXTRA, PreparedFolder, reference_path
from fairseq_ext.data.manifest import Manifest
from fairseq_ext.data.source_text import split_text
from fairseq_ext.data.storage import write_rows
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import Extent, find_text, name_lines, read_lines
from fairseq_ext.languages import check_direction
from fairseq_ext.runtime.engine import EOS

logger = logging.getLogger(__name__)


class Corpus(NamedTuple):
    prefixes: dict[str, str]
    """For each split of pairs, the name of its two files without their languages."""
    text: Path | None = None
    """In their place, source text that is not yet split."""
    extra: Path | None = None
    """More source text. It adds nothing to the vocabulary, since the teacher never sees it."""
    is_distilled: bool = False
    """Whether the pairs' targets are a teacher's."""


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
            splits = split_text(text, languages[0], Path(scratch))
            files = {split: [file] for split, file in splits.items()} | files
        counts = {split: _count_lines(*sides) for split, sides in files.items()}
        leaks = _leaks(files) if corpus.extra else set()

        def lines_of(split: str, side: int) -> Iterator[str]:
            return islice(read_lines(files[split][side]), counts[split])

        def training_lines(step: str, sides: tuple[int, ...]) -> Iterator[str]:
            lines = chain.from_iterable(lines_of("train", side) for side in sides)
            return iter(tqdm(lines, step, len(sides) * counts["train"], unit=" lines"))

        sides = vocabulary.write(draft, languages, training_lines)
        digests = (digest_dictionary(side.dictionary) for side in sides)
        Manifest(*languages, dict(zip(languages, digests, strict=True))).write(draft)
        for split, side, file in ((s, *own) for s in files for own in enumerate(files[s])):
            lang, shown = languages[side], text if text and split != EXTRA else file
            bar = tqdm(lines_of(split, side), f"{split}.{lang}", counts[split], unit=" lines")
            rows = sides[side].encode(bar, shown, split == "train", is_target=side == 1)
            if split == EXTRA:
                rows = ([EOS] if n in leaks else row for n, row in enumerate(rows, 1))
            if side == 1 and corpus.is_distilled:
                PreparedFolder(draft).store_distilled(split, rows, f"text from {file.name}")
            else:
                name = f"{split}.{'-'.join(languages)}.{lang}"
                write_rows(draft / name, rows, len(sides[side].dictionary))
            if split not in ("train", EXTRA):
                _keep_text(lines_of(split, side), reference_path(draft, split, lang))
    logger.info("wrote %s: %s lines, %s symbols", out, counts, [len(s.dictionary) for s in sides])


def _count_lines(*sides: Path) -> int:
    """Blank lines at the end do not count, unless the other side has text there."""
    extents = [Extent.of(read_lines(file)) for file in sides]
    for file, extent in zip(sides, extents, strict=True):
        if not extent.filled:
            raise InputError(f"{file} is empty")
    count = max(extent.filled for extent in extents)
    if not all(extent.fits(count) for extent in extents):
        raise InputError(
            f"{sides[0]} has {extents[0]} but {sides[1]} has {extents[1]}; they must match"
        )
    return count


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
