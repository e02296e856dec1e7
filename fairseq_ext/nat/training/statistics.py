"""What a student keeps of its training text: n-grams, and the tokens and links of its shortlist."""

import logging
import zlib
from collections.abc import Iterable

import numpy as np

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.storage import Rows
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import evenly_spaced
from fairseq_ext.nat.student.counts import NgramCounts
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.student.shortlist import Shortlist, link_keys
from fairseq_ext.nat.training.dataset import PairDataset, load_pairs
from fairseq_ext.nat.training.length import fit_bonus
from fairseq_ext.runtime.search.ngrams import ngram_keys
from fairseq_ext.tokenization.special_ids import PAD

logger = logging.getLogger(__name__)

_MAX_COUNTED_TOKENS = 8_000_000  # Of a longer text, evenly spaced lines are counted.
_CHECKSUM_LINES = 1000
_FEWEST_TARGETS = 5000  # The n-grams of a shorter text make a trained student worse.


def count_text(student: FertilityTransformer, pairs: PairDataset) -> None:
    """Add a text to the student's n-grams and shortlist. It counts once, however often it comes."""
    decoder = student.decoder
    limits = student.max_positions()
    if decoder.ngrams is not None:
        _count_ngrams(decoder.ngrams, pairs, limits)
    if decoder.shortlist is not None:
        teach_shortlist(decoder.shortlist, pairs, limits)


def _count_ngrams(ngrams: NgramCounts, pairs: PairDataset, limits: tuple[int, int]) -> None:
    lines = _lines_to_count(pairs, limits)
    if lines:
        ngrams.add(_checksum(pairs), lambda: ngram_keys(_join_lines(pairs.tgt, lines), ngrams.size))


def teach_shortlist(shortlist: Shortlist, pairs: PairDataset, limits: tuple[int, int]) -> None:
    """Add a text's target tokens to a shortlist, and its links if it has been aligned.

    `limits` are the longest source and target whose links count.
    """
    links = shortlist.links
    lines = [] if pairs.links is None else _lines_to_count(pairs, limits)
    if lines:
        links.add(_checksum(pairs), lambda: _find_link_keys(pairs, lines, links.size))
    else:  # The links of another text would hide what this one teaches.
        links.clear()
        logger.info("after `fairseq-ext align`, each sentence would get a shortlist of its own")
    shortlist.add(pairs.target_tokens)


def add_missing_ngrams(student: FertilityTransformer, vocabularies: Vocabularies) -> bool:
    """Give a student with a blank and no n-grams those of its folder. Return whether it got any."""
    ngrams = student.decoder.ngrams
    if ngrams is None or not ngrams.is_empty:
        return False
    try:
        pairs = _load_training_pairs(vocabularies)
    except InputError as error:
        logger.warning("this student gets no n-grams to guide it, for want of its text: %s", error)
        return False
    count_text(student, pairs)
    sources, target_lengths = pairs.sample_lengths(student.max_positions())
    fit_bonus(student, sources, target_lengths)
    logger.info("added the n-grams of the %d training targets in %s", len(pairs), vocabularies.path)
    return True


def _load_training_pairs(vocabularies: Vocabularies) -> PairDataset:
    folder = PreparedFolder(vocabularies.path, vocabularies.source_lang, vocabularies.target_lang)
    kind = folder.choose_targets("train", "auto")
    pairs = load_pairs(folder, "train", kind, training=True)
    pairs.leave_out_unusable()
    if len(pairs) < _FEWEST_TARGETS:
        raise InputError(f"{folder.path} has under {_FEWEST_TARGETS} training pairs")
    return pairs


def _lines_to_count(pairs: PairDataset, limits: tuple[int, int]) -> list[int]:
    max_lines = int(_MAX_COUNTED_TOKENS / pairs.tgt_sizes.mean())
    return pairs.spread_lines(max(max_lines, 1), limits)


def _checksum(pairs: PairDataset) -> int:
    """Identify a text by its number of lines and a sample of its targets."""
    tokens = _join_lines(pairs.tgt, evenly_spaced(len(pairs), _CHECKSUM_LINES))
    return zlib.crc32(tokens.astype("<i8").tobytes(), len(pairs))


def _join_lines(rows: Rows, lines: Iterable[int]) -> np.ndarray:
    return np.concatenate([rows[line].numpy() for line in lines])


def _find_link_keys(pairs: PairDataset, lines: list[int], size: int) -> np.ndarray:
    """Return the `link_keys` of all target tokens of these lines."""
    sources = _join_lines(pairs.src, lines)
    targets = _join_lines(pairs.tgt, lines)
    links = _join_lines(pairs.links, lines)  # Source positions from 1 on, and 0 for no link.
    source_lengths = pairs.src_sizes[lines].astype(np.int64)
    line_starts = source_lengths.cumsum() - source_lengths
    starts = line_starts.repeat(pairs.tgt_sizes[lines])  # Of each target token's source.
    linked_sources = np.where(links > 0, sources[starts + links - 1], PAD)
    return link_keys(linked_sources, targets, size)
