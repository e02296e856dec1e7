"""IBM Model 2 with a prior that favours the diagonal (Dyer, Chahuneau and Smith, 2013).

It is the model of `fast_align -d -o -v -N`. Pairs with the same two lengths share their prior, so
they are stacked, and each step of EM is a few array operations on a stack.

A *cell* is a target token together with a source token of the same pair. Its *key* holds the two
words' ids in one integer. The *lexicon* has p(target word | source word) for each distinct key, and
the *tension* says how steeply the prior falls away from the diagonal.
"""

import logging
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from tqdm import tqdm

from fairseq_ext.align.corpus import Corpus, Ragged

logger = logging.getLogger(__name__)

_EM_ROUNDS = 4
_PASSES = _EM_ROUNDS + 3
"""Besides EM: collecting the keys, looking them up, and choosing the links."""
_DIRICHLET_PRIOR = 0.01
_START_TENSION = 4.0
_MIN_TENSION = 0.1
_MAX_TENSION = 14.0
_TENSION_STEPS = 8
_TENSION_RATE = 20.0
_STACK_CELLS = 1 << 20
_TARGET_BITS = 32
"""The lower bits of a key, which hold the target word. The source word is above them."""
_STORED_INDEX = np.dtype(np.uint32)


@dataclass
class _Stack:
    """Pairs that all have the same two lengths."""

    pairs: np.ndarray
    source_length: int
    target_length: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.pairs), self.target_length, self.source_length

    def keys(self, corpus: Corpus) -> np.ndarray:
        """Compute the key of each cell: [pairs, target, source]."""
        sources = corpus.sources.values[corpus.sources.flat_indices(self.pairs, self.source_length)]
        targets = corpus.targets.values[corpus.targets.flat_indices(self.pairs, self.target_length)]
        upper_bits = sources.astype(np.int64) << _TARGET_BITS
        return upper_bits[:, None, :] | targets[:, :, None]

    def distances(self, first_target: int = 1) -> np.ndarray:
        """Compute each cell's distance from the diagonal: [target, source]."""
        sources = np.arange(1, self.source_length + 1) / self.source_length
        targets = (np.arange(self.target_length) + first_target) / self.target_length
        return np.abs(targets[:, None] - sources)

    def link_weights(self, entries: np.ndarray, lexicon: np.ndarray, tension: float) -> np.ndarray:
        """Compute the cells' unnormalised posteriors, from their entries in the lexicon.

        `entries` and the result are [pairs, target, source].
        """
        prior = np.exp(-tension * self.distances())
        return lexicon[entries] * prior


class _CellIndex:
    """Each cell's entry in the lexicon. These are looked up once, and kept on disk."""

    def __init__(
        self, corpus: Corpus, stacks: list[_Stack], file: IO[bytes], progress: tqdm
    ) -> None:
        self._stacks = stacks
        self._file = file
        self._progress = progress
        self.keys = _collect_keys(corpus, stacks, progress)
        """The key of each entry, in rising order."""
        for stack in stacks:
            distinct_keys, inverse = np.unique(stack.keys(corpus), return_inverse=True)
            distinct_entries = np.searchsorted(self.keys, distinct_keys).astype(_STORED_INDEX)
            file.write(distinct_entries[inverse].tobytes())
            progress.update()

    def __iter__(self) -> Iterator[tuple[_Stack, np.ndarray]]:
        """Yield each stack with its cells' entries: [pairs, target, source]."""
        self._file.seek(0)
        for stack in self._stacks:
            stored = self._file.read(math.prod(stack.shape) * _STORED_INDEX.itemsize)
            entries = np.frombuffer(stored, _STORED_INDEX).astype(np.intp)
            yield stack, entries.reshape(stack.shape)
            self._progress.update()


def align(corpus: Corpus) -> Ragged:
    """Link each target token to its most probable source token."""
    stacks = list(_stack_pairs(corpus))
    with (
        tempfile.TemporaryFile() as scratch,
        tqdm(desc="aligning", total=_PASSES * len(stacks), unit=" stacks") as progress,
    ):
        index = _CellIndex(corpus, stacks, scratch, progress)
        lexicon = np.ones(len(index.keys))
        tension = _START_TENSION
        for round_number in range(_EM_ROUNDS):
            counts, observed_distance = _expected_counts(index, lexicon, tension)
            lexicon = _variational_lexicon(counts, index.keys >> _TARGET_BITS)
            if round_number > 0:  # The first posteriors only echo the prior.
                tension = _fit_tension(stacks, observed_distance, tension)

        alignment = corpus.blank_alignment()
        for stack, entries in index:
            weights = stack.link_weights(entries, lexicon, tension)
            target_tokens = corpus.targets.flat_indices(stack.pairs, stack.target_length)
            alignment.values[target_tokens] = weights.argmax(axis=2)
    logger.info("final tension %.2f", tension)
    return alignment


def _stack_pairs(corpus: Corpus) -> Iterator[_Stack]:
    """Group the alignable pairs by their two lengths, into stacks of a limited number of cells."""
    pairs = corpus.alignable_pairs()
    source_lengths = corpus.sources.lengths
    target_lengths = corpus.targets.lengths
    pairs = pairs[np.lexsort((source_lengths[pairs], target_lengths[pairs]))]
    source_changes = np.diff(source_lengths[pairs]) != 0
    target_changes = np.diff(target_lengths[pairs]) != 0
    group_starts = np.flatnonzero(source_changes | target_changes) + 1
    for group in np.split(pairs, group_starts):
        source_length = int(source_lengths[group[0]])
        target_length = int(target_lengths[group[0]])
        size = max(_STACK_CELLS // (source_length * target_length), 1)
        for start in range(0, len(group), size):
            yield _Stack(group[start : start + size], source_length, target_length)


def _collect_keys(corpus: Corpus, stacks: list[_Stack], progress: tqdm) -> np.ndarray:
    """Find the sorted keys of all words that meet in a pair.

    New keys are merged in once they outnumber the merged ones, which bounds both memory and work.
    """
    found: list[np.ndarray] = []
    unmerged = 0
    for stack in stacks:
        keys = _sorted_distinct(stack.keys(corpus))
        found.append(keys)
        unmerged += len(keys)
        if unmerged > max(len(found[0]), _STACK_CELLS):
            found = [_sorted_distinct(np.concatenate(found))]
            unmerged = 0
        progress.update()
    return _sorted_distinct(np.concatenate(found))


def _sorted_distinct(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys, axis=None)
    is_new = np.ones(len(keys), bool)
    is_new[1:] = keys[1:] != keys[:-1]
    return keys[is_new]


def _expected_counts(
    index: _CellIndex, lexicon: np.ndarray, tension: float
) -> tuple[np.ndarray, float]:
    """Do EM's first step: count each entry's links, and sum their distances from the diagonal."""
    counts = np.zeros(len(lexicon))
    total_distance = 0.0
    for stack, entries in index:
        posteriors = stack.link_weights(entries, lexicon, tension)
        posteriors /= posteriors.sum(axis=2, keepdims=True)
        np.add.at(counts, entries.ravel(), posteriors.ravel())
        # fast_align numbers the targets from 0 in this one sum, which loosens the prior.
        distances = stack.distances(first_target=0)
        total_distance += float((posteriors.sum(axis=0) * distances).sum())
    return counts, total_distance


def _variational_lexicon(counts: np.ndarray, source_words: np.ndarray) -> np.ndarray:
    """Estimate p(target word | source word) by mean field, under the Dirichlet prior.

    `counts`, `source_words` and the result are [entries].
    """
    counts = counts + _DIRICHLET_PRIOR
    source_totals = np.bincount(source_words, counts)
    return np.exp(_digamma(counts) - _digamma(source_totals)[source_words])


def _digamma(values: np.ndarray) -> np.ndarray:
    return torch.from_numpy(values).digamma().numpy()


def _fit_tension(stacks: list[_Stack], observed_distance: float, tension: float) -> float:
    """Take gradient steps that bring the prior's summed distance towards the observed one."""
    target_tokens = sum(len(stack.pairs) * stack.target_length for stack in stacks)
    distances_by_stack = [stack.distances() for stack in stacks]
    for _ in range(_TENSION_STEPS):
        expected_distance = 0.0
        for stack, distances in zip(stacks, distances_by_stack, strict=True):
            prior = np.exp(-tension * distances)  # [target, source]
            mean_distances = (prior * distances).sum(axis=1) / prior.sum(axis=1)  # [target]
            expected_distance += len(stack.pairs) * mean_distances.sum()
        tension += _TENSION_RATE * (expected_distance - observed_distance) / target_tokens
        tension = min(max(tension, _MIN_TENSION), _MAX_TENSION)
    return tension
