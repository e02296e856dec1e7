"""Taking in a corpus that another system has already decoded."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from fairseq.data import Dictionary
from tqdm import tqdm

from fairseq_ext.data.encoders import encode_sentences
from fairseq_ext.data.folder import EXTRA, REFERENCES, PreparedFolder
from fairseq_ext.data.order import check_no_shift, check_output_order
from fairseq_ext.data.screening import Pair, Screening
from fairseq_ext.data.storage import Row, sentence_lengths
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import LineCount, read_lines
from fairseq_ext.runtime.text.faults import Fault
from fairseq_ext.tokenization.joining import join_subwords

logger = logging.getLogger(__name__)

FORMATS = ("auto", "raw", "subwords")
_HYPOTHESIS = re.compile(
    r"""
    (?P<kind>[HD]) - (?P<sentence>\d+)
    [ ] -? (?: [\d.]+ (?:e[-+]?\d+)? | inf | nan )  # The score.
    (?: [ ] (?P<text>.*) )?
    """,
    re.VERBOSE,
)
"""A translation in the output of `fairseq-generate`, once its tabs have become spaces."""
_CONTINUED = "@@"
"""The mark at the end of a subword that does not end its word."""


def read_translations(folder: PreparedFolder, split: str, path: Path, kinds: str) -> list[str]:
    """Read a translation for each source of `split`, in the sources' order, as the file spells it.

    The file has one translation a line, or is the output of `fairseq-generate`. Then `kinds` says
    which of its lines are preferred: "HD" for the model's tokens, or "DH" for the finished text.
    """
    sources = folder.sources(split)
    lines = _read_in_order(path, split, len(sources), kinds)
    check_no_shift(sentence_lengths(sources), _line_lengths(lines), path)
    return lines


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
    lines = _read_in_order(path, split, len(folder.sources(split)), kinds="HD")
    if form == "auto":
        form = "subwords" if are_subwords(lines, folder.subword_scheme) else "raw"
        logger.info("reading %s as --format %s", path, form)

    drops = screening.find_drops(_pair_with_sources(folder, split, lines, form))
    if drops.are_too_many and drops.lines_with(Fault.LOOP):
        # Foreign subwords can look like loops. Encoding them raises a message of their own.
        for _ in _encode_lines(folder, split, lines, form, path):
            pass
    drops.check(path)
    if not trust_order:
        _check_order(folder, split, drops.blank_lines(lines), path)
    drops.report(path)
    return drops.empty_rows(_encode_lines(folder, split, lines, form, path))


def _read_in_order(path: Path, split: str, count: int, kinds: str) -> list[str]:
    """Read the `count` translations of a plain file, or of `fairseq-generate`'s output."""
    lines: list[str] = []
    unread = read_lines(path)
    for line in unread:
        if _HYPOTHESIS.fullmatch(line):  # Then all before it was fairseq's log.
            return _best_hypotheses(chain([line], unread), count, path, kinds)
        lines.append(line)
    line_count = LineCount.of(lines)
    if not line_count.fits(count):
        raise InputError(
            f"{path} has {line_count} but the {split} split has {count}; they must match"
        )
    del lines[count:]
    return lines


def _best_hypotheses(lines: Iterable[str], count: int, path: Path, kinds: str) -> list[str]:
    """Take each sentence's first hypothesis, of the first of the `kinds` that the lines have."""
    texts_by_kind: dict[str, dict[int, str]] = {}
    for line in lines:
        match = _HYPOTHESIS.fullmatch(line)
        if match:
            texts = texts_by_kind.setdefault(match["kind"], {})
            texts.setdefault(int(match["sentence"]), match["text"] or "")
    kind = min(texts_by_kind, key=kinds.index)
    best = texts_by_kind[kind]

    if max(best) >= count:
        raise InputError(
            f"{path} translates sentence {max(best)}, but the split has only {count} sentences; "
            "was it decoded from another corpus?"
        )
    missing = [sentence for sentence in range(count) if sentence not in best]
    if missing:
        raise InputError(
            f"{path} translates {len(best)} of {count} sentences, and the first one missing is "
            f"{kind}-{missing[0]}; decode again with --user-dir, so that fairseq drops no batch"
        )
    return [best[sentence] for sentence in range(count)]


def _pair_with_sources(
    folder: PreparedFolder, split: str, lines: list[str], form: str
) -> Iterator[Pair]:
    """Yield each translation with its number and its source, both as plain text."""
    sources = folder.sources(split)
    for number, line in enumerate(tqdm(lines, "checking", unit=" lines")):
        source = folder.source_text(sources[number].tolist())
        translation = line
        if form == "subwords":
            translation = join_subwords(line.split(), folder.subword_scheme)
        yield number, source, translation


def _encode_lines(
    folder: PreparedFolder, split: str, lines: list[str], form: str, path: Path
) -> Iterator[Row]:
    cut = str.split if form == "subwords" else target_cutter(folder, split)
    sentences = (cut(line) for line in tqdm(lines, "encoding", unit=" lines"))
    yield from encode_sentences(folder.target_dictionary, sentences, path)


def _check_order(folder: PreparedFolder, split: str, lines: Iterable[str], path: Path) -> None:
    source_lengths = sentence_lengths(folder.sources(split))
    reference_lengths = None
    if folder.has_references(split):
        reference_lengths = sentence_lengths(folder.targets(split, REFERENCES))
    check_output_order(source_lengths, _line_lengths(lines), reference_lengths, path)


def _line_lengths(lines: Iterable[str]) -> np.ndarray:
    return np.array([len(line) for line in lines])


def are_subwords(lines: list[str], scheme: str | None) -> bool:
    """Whether the lines are subwords, not raw text. Without a scheme the two are the same."""
    if scheme is None:
        return True
    if scheme == "sentencepiece":
        marked = sum("▁" in line for line in lines)
        filled = len(lines) - lines.count("")
        return marked > filled / 2
    return any("@@ " in line for line in lines)


def target_cutter(folder: PreparedFolder, split: str) -> Callable[[str], list[str]]:
    """Make a function that cuts raw text in the target language into the folder's subwords."""
    if folder.subword_scheme == "sentencepiece":
        return folder.target_tokenizer().cut
    if split == EXTRA:  # It has no targets to take examples from.
        split = "train"
    targets = folder.targets(split, folder.scored_against(split))
    examples = (targets[line].tolist() for line in range(len(targets)))
    return _ExampleCutter(folder.target_dictionary, examples).cut


class _ExampleCutter:
    """Cuts words into `@@` subwords without the BPE codes, which a `data-bin` does not hold.

    BPE always cuts a word the same way, so a word of the example sentences is cut as it is there.
    Any other is cut into the dictionary's longest subwords.
    """

    def __init__(self, dictionary: Dictionary, examples: Iterable[list[int]]) -> None:
        self._dictionary = dictionary
        self._known_cuts: dict[str, list[str]] = {}
        for sentence in examples:
            self._learn_cuts(sentence)

    def _learn_cuts(self, sentence: list[int]) -> None:
        word = ""
        subwords = []
        for token in sentence:
            subword = self._dictionary[token]
            subwords.append(subword)
            word += subword.removesuffix(_CONTINUED)
            if not subword.endswith(_CONTINUED):
                self._known_cuts.setdefault(word, subwords)
                word = ""
                subwords = []

    def cut(self, line: str) -> list[str]:
        subwords = []
        for word in line.split():
            if word in self._known_cuts:
                subwords += self._known_cuts[word]
            else:
                subwords += self._cut_greedily(word)
        return subwords

    def _cut_greedily(self, word: str) -> list[str]:
        subwords = []
        rest = word
        while rest not in self._dictionary:
            start = self._longest_known_start(rest)
            if not start:
                break
            subwords.append(start + _CONTINUED)
            rest = rest.removeprefix(start)
        subwords.append(rest)
        return subwords

    def _longest_known_start(self, text: str) -> str:
        """Find the longest start of the text that the dictionary has as a continued subword."""
        for end in range(len(text) - 1, 0, -1):
            if text[:end] + _CONTINUED in self._dictionary:
                return text[:end]
        return ""
