"""Taking in a corpus that another system has already decoded."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq_ext.data.encoding import encode_checked
from fairseq_ext.data.folder import EXTRA, REFERENCES, PreparedFolder
from fairseq_ext.data.order import check_no_shift, check_output_order
from fairseq_ext.data.screening import Pair, Screening
from fairseq_ext.data.storage import Row
from fairseq_ext.data.subwords import MarkedSubwords
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import Extent, read_lines
from fairseq_ext.runtime.text.faults import Fault
from fairseq_ext.tokenization.joining import piece_text

logger = logging.getLogger(__name__)

FORMATS = ("auto", "raw", "subwords")
_HYPOTHESIS = re.compile(r"([HD])-(\d+) (?:-?(?:[\d.]+(?:e[-+]?\d+)?|inf|nan))(?: (.*))?")


def read_translations(folder: PreparedFolder, split: str, path: Path, kinds: str) -> list[str]:
    """One translation for each source of `split`, in the sources' order, as the file spells it.

    The file has one translation a line, or is the output of `fairseq-generate`. Then `kinds` says
    which of its lines are preferred: "HD" for the model's tokens, or "DH" for the finished text.
    """
    sources = folder.sources(split)
    lines = _read_in_order(path, split, len(sources), kinds)
    check_no_shift(sources.sizes - 1, _lengths(lines), path)
    return lines


def _read_in_order(path: Path, split: str, count: int, kinds: str) -> list[str]:
    lines: list[str] = []
    rest = read_lines(path)
    for line in rest:
        if _HYPOTHESIS.fullmatch(line):
            lines = _best_hypotheses(chain([line], rest), count, path, kinds)
            break
        lines.append(line)
    if not (extent := Extent.of(lines)).fits(count):
        raise InputError(f"{path} has {extent} but the {split} split has {count}; they must match")
    del lines[count:]
    return lines


def _lengths(lines: Iterable[str]) -> np.ndarray:
    return np.array([len(line) for line in lines])


def read_decoded(
    folder: PreparedFolder,
    split: str,
    path: Path,
    form: str,
    screening: Screening,
    trust_order: bool,
) -> Iterator[Row]:
    """Check a file of a teacher's translations, and then encode those that are not dropped.

    `form` says whether they are raw text or subwords.
    """
    sources = folder.sources(split)
    lines = _read_in_order(path, split, len(sources), "HD")
    if form == "auto":
        form = "subwords" if is_cut(lines, folder.subword_scheme) else "raw"
        logger.info("reading %s as --format %s", path, form)

    def pairs() -> Iterator[Pair]:
        for line, text in enumerate(tqdm(lines, "checking", unit=" lines")):
            if form == "subwords":
                text = piece_text(text.split(), folder.subword_scheme)
            yield line, folder.source_text(sources[line].tolist()), text

    def rows() -> Iterator[Row]:
        cut = str.split if form == "subwords" else cutter(folder, split)
        sentences = map(cut, tqdm(lines, "encoding", unit=" lines"))
        yield from encode_checked(folder.target_dictionary, sentences, path)

    drops = screening.judge(pairs())
    if drops.are_too_many and drops.lines_with(Fault.LOOP):
        for _ in rows():  # Foreign subwords can look like loops, and have a message of their own.
            pass
    drops.check(path)
    if not trust_order:
        _check_order(folder, split, _lengths(drops.blank_lines(lines)), path)
    drops.report(path)
    return drops.empty_rows(rows())


def _check_order(folder: PreparedFolder, split: str, lengths: np.ndarray, path: Path) -> None:
    sources = folder.sources(split)
    reference_lengths = None
    if folder.has_references(split):
        references = folder.targets(split, REFERENCES)
        reference_lengths = references.sizes - 1
    check_output_order(sources.sizes - 1, lengths, reference_lengths, path)


def _best_hypotheses(lines: Iterable[str], count: int, path: Path, kinds: str) -> list[str]:
    """Each sentence's first line of the first of the `kinds` that the file has."""
    found: dict[str, dict[int, str]] = {kind: {} for kind in kinds}
    for match in filter(None, map(_HYPOTHESIS.fullmatch, lines)):
        found[match[1]].setdefault(int(match[2]), match[3] or "")
    kind, best = next(item for item in found.items() if item[1])
    if max(best) >= count:
        raise InputError(
            f"{path} translates sentence {max(best)}, but the split has only {count} sentences; "
            "was it decoded from another corpus?"
        )
    if missing := [i for i in range(count) if i not in best]:
        raise InputError(
            f"{path} translates {len(best)} of {count} sentences, and the first one missing is "
            f"{kind}-{missing[0]}; decode again with --user-dir, so that fairseq drops no batch"
        )
    return [best[i] for i in range(count)]


def is_cut(lines: list[str], scheme: str | None) -> bool:
    """Whether the lines are subwords, not raw text. Without a scheme the two are the same."""
    if scheme == "sentencepiece":
        return 2 * sum("▁" in line for line in lines) > sum(map(bool, lines))
    return scheme is None or any("@@ " in line for line in lines)


def cutter(folder: PreparedFolder, split: str) -> Callable[[str], list[str]]:
    """From raw text in the target language to the folder's subwords."""
    if folder.subword_scheme == "sentencepiece":
        return folder.target_tokenizer().cut
    split = "train" if split == EXTRA else split
    references = folder.targets(split, folder.scored_against(split))
    sentences = (references[i].tolist() for i in range(len(references)))
    return MarkedSubwords(folder.target_dictionary, sentences).cut
