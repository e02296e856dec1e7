"""IBM Model 2 with a prior that favours the diagonal (Dyer, Chahuneau and Smith, 2013).

It is the model of `fast_align -d -o -v -N`. Pairs with the same two lengths share their prior, so
they are stacked, and each step of EM is a few array operations on a stack.
"""

import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from fairseq_ext.align.corpus import Corpus, Ragged

logger = logging.getLogger(__name__)

_ROUNDS = 5
_DIRICHLET_PRIOR = 0.01
_START_TENSION = 4.0
_MIN_TENSION = 0.1
_MAX_TENSION = 14.0
_TENSION_STEPS = 8
_TENSION_RATE = 20.0
_STACK_CELLS = 1 << 20


@dataclass
class _Stack:
    pairs: np.ndarray
    source_length: int
    target_length: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.pairs), self.target_length, self.source_length

    def target_places(self, corpus: Corpus) -> np.ndarray:
        """[pairs, target] indices into the corpus's flat targets."""
        return corpus.targets.offsets[self.pairs, None] + np.arange(self.target_length)

    def word_pairs(self, corpus: Corpus) -> np.ndarray:
        """[pairs, target, source] keys, with the source word in the upper 32 bits."""
        places = corpus.sources.offsets[self.pairs, None] + np.arange(self.source_length)
        sources = corpus.sources.values[places].astype(np.int64) << 32
        return sources[:, None, :] | corpus.targets.values[self.target_places(corpus)][:, :, None]

    def distance(self, first_target: int = 1) -> np.ndarray:
        """[target, source] distance from the diagonal."""
        sources = np.arange(1, self.source_length + 1) / self.source_length
        targets = (np.arange(self.target_length) + first_target) / self.target_length
        return np.abs(targets[:, None] - sources)


def align(corpus: Corpus) -> Ragged:
    """Link each target token to its most probable source token."""
    stacks = list(_stacks(corpus))
    with (
        tempfile.TemporaryFile() as scratch,
        tqdm(desc="aligning", total=(_ROUNDS + 2) * len(stacks), unit=" stacks") as progress,
    ):
        table = _distinct_word_pairs(corpus, stacks, progress)
        # Each cell's place in the table is looked up once, and kept on disk.
        for stack in stacks:
            keys, inverse = np.unique(stack.word_pairs(corpus), return_inverse=True)
            scratch.write(np.searchsorted(table, keys).astype(np.uint32)[inverse].tobytes())
            progress.update()

        def joint(
            lexicon: np.ndarray, tension: float
        ) -> Iterator[tuple[_Stack, np.ndarray, np.ndarray]]:
            """Each stack with its cells and their unnormalised posteriors."""
            scratch.seek(0)
            for stack in stacks:
                stored = np.frombuffer(scratch.read(4 * int(np.prod(stack.shape))), np.uint32)
                cells = stored.astype(np.intp).reshape(stack.shape)
                yield stack, cells, lexicon[cells] * np.exp(-tension * stack.distance())
                progress.update()

        lexicon = np.ones(len(table))
        tension = _START_TENSION
        for done in range(_ROUNDS - 1):
            counts = np.zeros(len(table))
            observed = 0.0
            for stack, cells, posterior in joint(lexicon, tension):
                posterior /= posterior.sum(axis=2, keepdims=True)
                np.add.at(counts, cells.ravel(), posterior.ravel())
                # fast_align numbers the targets from 0 in this one sum, which loosens the prior.
                observed += float((posterior.sum(axis=0) * stack.distance(first_target=0)).sum())
            lexicon = _variational_lexicon(counts, table >> 32)
            if done:  # The first posteriors only echo the prior.
                tension = _fit_tension(stacks, observed, tension)

        alignment = corpus.blank_alignment()
        for stack, _, posterior in joint(lexicon, tension):
            alignment.values[stack.target_places(corpus)] = posterior.argmax(axis=2)
    logger.info("final tension %.2f", tension)
    return alignment


def _stacks(corpus: Corpus) -> Iterator[_Stack]:
    pairs = corpus.alignable()
    lengths = np.stack([corpus.sources.lengths[pairs], corpus.targets.lengths[pairs]], axis=1)
    order = np.lexsort(lengths.T)
    changes = np.flatnonzero(np.diff(lengths[order], axis=0).any(axis=1)) + 1
    for group in np.split(order, changes):
        source_length, target_length = lengths[group[0]].tolist()
        step = max(_STACK_CELLS // (source_length * target_length), 1)
        for start in range(0, len(group), step):
            yield _Stack(pairs[group[start : start + step]], source_length, target_length)


def _distinct_word_pairs(corpus: Corpus, stacks: list[_Stack], progress: tqdm) -> np.ndarray:
    """The sorted keys of all words that meet in a pair."""

    def distinct(keys: np.ndarray) -> np.ndarray:
        keys = np.sort(keys, axis=None)
        return keys[np.append(True, keys[1:] != keys[:-1])]

    found: list[np.ndarray] = []
    waiting = 0
    for stack in stacks:
        found.append(distinct(stack.word_pairs(corpus)))
        waiting += len(found[-1])
        if waiting > max(len(found[0]), _STACK_CELLS):
            found = [distinct(np.concatenate(found))]
            waiting = 0
        progress.update()
    return distinct(np.concatenate(found))


def _variational_lexicon(counts: np.ndarray, source_words: np.ndarray) -> np.ndarray:
    """The mean-field estimate of p(target word | source word) under the Dirichlet prior."""
    counts = counts + _DIRICHLET_PRIOR
    totals = torch.from_numpy(np.bincount(source_words, counts)).digamma().numpy()
    return np.exp(torch.from_numpy(counts).digamma().numpy() - totals[source_words])


def _fit_tension(stacks: list[_Stack], observed: float, tension: float) -> float:
    """Take gradient steps that bring the prior's summed distance towards the observed one."""
    tokens = sum(len(stack.pairs) * stack.target_length for stack in stacks)
    distances = [stack.distance() for stack in stacks]
    for _ in range(_TENSION_STEPS):
        expected = 0.0
        for stack, distance in zip(stacks, distances, strict=True):
            prior = np.exp(-tension * distance)
            expected += (
                len(stack.pairs) * ((prior * distance).sum(axis=1) / prior.sum(axis=1)).sum()
            )
        tension += _TENSION_RATE * (expected - observed) / tokens
        tension = min(max(tension, _MIN_TENSION), _MAX_TENSION)
    return tension
