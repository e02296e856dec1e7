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
from fairseq_ext.data.order import first_disorder, first_shift
from fairseq_ext.data.subwords import MarkedSubwords
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import Extent, name_lines, read_lines

logger = logging.getLogger(__name__)

FORMATS = ("auto", "raw", "subwords")
_HYPOTHESIS = re.compile(r"([HD])-(\d+) (?:-?(?:[\d.]+(?:e[-+]?\d+)?|inf|nan))(?: (.*))?")


def read_translations(folder: PreparedFolder, split: str, path: Path, kinds: str) -> list[str]:
    """One translation for each source of `split`, in the sources' order, as the file spells it.

    The file has one translation a line, or is the output of `fairseq-generate`. Then `kinds` says
    which of its lines are preferred: "HD" for the model's tokens, or "DH" for the finished text.
    """
    sources = folder.sources(split)
    lines: list[str] = []
    rest, count = read_lines(path), len(sources)
    for line in rest:
        if _HYPOTHESIS.fullmatch(line):
            lines = _best_hypotheses(chain([line], rest), count, path, kinds)
            break
        lines.append(line)
    if not (extent := Extent.of(lines)).fits(count):
        raise InputError(f"{path} has {extent} but the {split} split has {count}; they must match")
    del lines[count:]
    if stretch := first_shift(sources.sizes, _lengths(lines)):
        raise _out_of_order(path, stretch, "follow those of neighbouring sources, so a line is out")
    return lines


def _lengths(lines: list[str]) -> np.ndarray:
    return np.array([len(line) for line in lines])


def _out_of_order(path: Path, stretch: range, finding: str) -> InputError:
    return InputError(
        f"in lines {stretch.start + 1} to {stretch.stop} of {path}, the lengths {finding}; give "
        "one translation for each source, in order"
    )


def read_decoded(folder: PreparedFolder, split: str, path: Path, form: str) -> Iterator[list[int]]:
    """Encode `read_translations`. `form` says whether they are raw text or subwords."""
    lines, sources = read_translations(folder, split, path, "HD"), folder.sources(split)
    (wanted,) = np.nonzero(sources.sizes > 1)
    blank = [i + 1 for i in wanted.tolist() if not lines[i]]
    message = f"{path} is blank for {len(blank)} of {len(wanted)} sources"
    if 2 * len(blank) > len(wanted):
        raise InputError(f"{message}; decode them again")
    # Blank lines have no length to judge. A system that is only compared may be as bad as it likes.
    (filled,) = np.nonzero(lengths := _lengths(lines))
    references = folder.targets(split, REFERENCES) if folder.has_references(split) else None
    given = sources.sizes[filled], lengths[filled], references and references.sizes[filled]
    if stretch := first_disorder(*given):
        stretch = range(filled[stretch.start], filled[stretch.stop - 1] + 1)
        raise _out_of_order(path, stretch, "do not follow those of the sources")
    if blank:
        logger.warning("%s, at %s; training leaves those out", message, name_lines(blank))
    if form == "auto":
        form = "subwords" if is_cut(lines, folder.subword_scheme) else "raw"
        logger.info("reading %s as --format %s", path, form)
    cut = str.split if form == "subwords" else cutter(folder, split)
    sentences = map(cut, tqdm(lines, "encoding", unit=" lines"))
    return encode_checked(folder.target_dictionary, sentences, path)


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
