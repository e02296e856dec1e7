"""Taking in a corpus that a teacher has already decoded."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.data.prepare import encode_checked
from fairseq_ext.data.subwords import MarkedSubwords
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import read_lines
from fairseq_ext.runtime.lexicon import SENTENCEPIECE, load_sentencepiece

logger = logging.getLogger(__name__)

FORMATS = ("auto", "raw", "subwords")
_HYPOTHESIS = re.compile(r"([HD])-(\d+) (?:-?(?:[\d.]+(?:e[-+]?\d+)?|inf|nan))(?: (.*))?")


def read_decoded(folder: PreparedFolder, split: str, path: Path, form: str) -> Iterator[list[int]]:
    """Encode one translation for each source of `split`, in the sources' order.

    The file has one translation a line, or is the output of `fairseq-generate`. Either way, `form`
    says whether the translations are raw text or subwords.
    """
    count = len(folder.sources(split))
    lines: list[str] = []
    rest = read_lines(path)
    for line in rest:
        if _HYPOTHESIS.fullmatch(line):
            lines = _best_hypotheses(chain([line], rest), count, path)
            break
        lines.append(line)
    if len(lines) != count:
        raise InputError(
            f"{path} has {len(lines)} lines but the {split} split has {count}; they must match"
        )
    if form == "auto":
        form = "subwords" if _is_cut(lines, folder.subword_scheme) else "raw"
        logger.info("reading %s as --format %s", path, form)
    cut = str.split if form == "subwords" else _cutter(folder, split)
    sentences = map(cut, tqdm(lines, "encoding", unit=" lines"))
    return encode_checked(folder.target_dictionary, sentences, path, strict=split == "train")


def _best_hypotheses(lines: Iterable[str], count: int, path: Path) -> list[str]:
    """The first H- line of each sentence, or its D- line in a file that has only those."""
    found: dict[str, dict[int, str]] = {"H": {}, "D": {}}
    for match in filter(None, map(_HYPOTHESIS.fullmatch, lines)):
        found[match[1]].setdefault(int(match[2]), match[3] or "")
    best = found["H"] or found["D"]
    if max(best) >= count:
        raise InputError(
            f"{path} translates sentence {max(best)}, but the split has only {count} sentences; "
            "was it decoded from another corpus?"
        )
    if missing := [i for i in range(count) if i not in best]:
        raise InputError(
            f"{path} translates {len(best)} of {count} sentences, and the first one missing is "
            f"H-{missing[0]}; decode again with --user-dir, so that fairseq drops no batch"
        )
    return [best[i] for i in range(count)]


def _is_cut(lines: list[str], scheme: str | None) -> bool:
    if scheme == "sentencepiece":
        return 2 * sum("▁" in line for line in lines) > sum(map(bool, lines))
    return scheme is None or any("@@ " in line for line in lines)


def _cutter(folder: PreparedFolder, split: str) -> Callable[[str], list[str]]:
    if folder.sentencepiece:
        pieces = load_sentencepiece(folder.sentencepiece)
        return lambda line: pieces.encode(line, out_type=str)
    if folder.subword_scheme == "sentencepiece":
        raise InputError(
            f"raw text needs the subword model; copy it to {folder.path}/{SENTENCEPIECE}"
        )
    references = folder.targets(split, REFERENCES)
    sentences = (references[i].tolist() for i in range(len(references)))
    return MarkedSubwords(folder.target_dictionary, sentences).cut
