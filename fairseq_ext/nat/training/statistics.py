"""What a student keeps of its training text: n-grams, and the tokens and links of its shortlist."""

import logging
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.storage import Rows
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import spread
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.student.shortlist import Shortlist, link_keys
from fairseq_ext.nat.training.dataset import PairDataset, load_pairs
from fairseq_ext.nat.training.length import fit_bonus
from fairseq_ext.runtime.search.ngrams import ngram_keys
from fairseq_ext.tokenization.special_ids import PAD

logger = logging.getLogger(__name__)

_TOKENS = 8_000_000  # Of a longer text, evenly spaced lines are counted.
_CHECKED_LINES = 1000


def count_text(student: FertilityTransformer, pairs: PairDataset) -> None:
    """Add this text to what the student has. A text is counted once, however often it is given."""
    ngrams = student.decoder.ngrams
    limits = student.max_positions()
    if ngrams is not None and (lines := _counted_lines(pairs, limits)):
        ngrams.add(_checksum(pairs), lambda: ngram_keys(_joined(pairs.tgt, lines), ngrams.size))
    if student.decoder.shortlist is not None:
        teach_shortlist(student.decoder.shortlist, pairs, limits)


def teach_shortlist(shortlist: Shortlist, pairs: PairDataset, limits: tuple[int, int]) -> None:
    links = shortlist.links
    if pairs.links is not None and (lines := _counted_lines(pairs, limits)):
        links.add(_checksum(pairs), lambda: _link_keys(pairs, lines, links.size))
    else:  # The links of another text would hide what this one teaches.
        links.clear()
        logger.info("after `fairseq-ext align`, each sentence would get a shortlist of its own")
    shortlist.add(pairs.target_tokens)


def complete(student: FertilityTransformer, words: Vocabularies) -> bool:
    """Give a student with a blank and no n-grams those of its folder. Say whether it got any."""
    ngrams = student.decoder.ngrams
    if ngrams is None or len(ngrams.keys):
        return False
    try:
        pairs = _training_pairs(words.path, words.source_lang, words.target_lang)
    except InputError as error:
        logger.warning("this student gets no n-grams to guide it, for want of its text: %s", error)
        return False
    count_text(student, pairs)
    fit_bonus(student, *pairs.sample(student.max_positions()))
    logger.info("added the n-grams of the %d training targets in %s", len(pairs), words.path)
    return True


def _training_pairs(path: Path, source_lang: str, target_lang: str) -> PairDataset:
    folder = PreparedFolder(path, source_lang, target_lang)
    pairs = load_pairs(folder, "train", folder.choose_targets("train", "auto"), training=True)
    pairs.leave_out_unusable()
    return pairs


def _counted_lines(pairs: PairDataset, limits: tuple[int, int]) -> list[int]:
    return pairs.spread(max(int(_TOKENS / pairs.tgt_sizes.mean()), 1), limits)


def _checksum(pairs: PairDataset) -> int:
    sample = _joined(pairs.tgt, spread(len(pairs), _CHECKED_LINES))
    return zlib.crc32(sample.astype("<i8").tobytes(), len(pairs))


def _joined(rows: Rows, lines: Iterable[int]) -> np.ndarray:
    return np.concatenate([rows[i].numpy() for i in lines])


def _link_keys(pairs: PairDataset, lines: list[int], size: int) -> np.ndarray:
    sources, targets, links = (_joined(rows, lines) for rows in (pairs.src, pairs.tgt, pairs.links))
    lengths = pairs.src_sizes[lines].astype(np.int64)
    starts = (lengths.cumsum() - lengths).repeat(pairs.tgt_sizes[lines])
    return link_keys(np.where(links > 0, sources[starts + links - 1], PAD), targets, size)
