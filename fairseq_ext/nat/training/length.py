"""Making a student with a blank write as much as its teacher.

Where it is unsure of the word, the blank is often the likeliest single symbol, so it would write
too little. A penalty on the blank makes up for that. N-grams charge for every token, and a bonus
makes up for them. Neither value needs references.
"""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.nat.engines.stages import StudentStages
from fairseq_ext.nat.student.decoder import Choices
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.training.dataset import PairDataset
from fairseq_ext.ops.spare import is_filler
from fairseq_ext.runtime.batching import Row, by_length, padded
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.search.guidance import WEIGHT
from fairseq_ext.tokenization.special_ids import BOS, PAD, UNK
from fairseq_ext.training.modes import evaluating

logger = logging.getLogger(__name__)

_TOKENS = 1024
_MOST_ROOM = 8
_PENALTIES = [step / 20 for step in range(-60, 61)]
_BONUSES = [step / 2 for step in range(-2, 7)]
"""Above the bonus with which an average bigram of the training text costs nothing."""
_LEAST_GAIN = 0.005
"""The share of the length that a unit of penalty must mend. A student that is sure of its blanks,
as between digits, would otherwise be pushed into errors for the last few tokens."""


def fit_length(student: FertilityTransformer, pairs: PairDataset) -> None:
    """Decode a sample of the training text, and store what gives it the right length."""
    if student.decoder.variant.blank:
        sample = pairs.sample(student.max_positions())
        fit_penalty(student, *sample)
        fit_bonus(student, *sample)


def fit_penalty(student: FertilityTransformer, sources: Sequence[Row], wanted: np.ndarray) -> None:
    """Set the penalty that brings the sources' translations, in all, nearest to `wanted` tokens."""
    penalty = student.decoder.blank_penalty
    tokens = 0
    lengths = np.zeros(len(_PENALTIES))
    assert penalty is not None
    penalties = torch.tensor(_PENALTIES, device=penalty.device)
    with evaluating(student):
        for _, found, count in _decoded(student, sources, wanted):
            tokens += count
            lengths += _lengths(found.logits, found.outputs != PAD, penalties).cpu().numpy()
    if tokens:
        best = _nearest(lengths / tokens, np.array(_PENALTIES))
        penalty.fill_(_PENALTIES[best])
        text = "a blank penalty of %.2f gives %.3f of the targets' length"
        logger.info(text, _PENALTIES[best], lengths[best] / tokens)


def fit_bonus(student: FertilityTransformer, sources: Sequence[Row], wanted: np.ndarray) -> None:
    """The same for the n-grams' bonus, under the present penalty and the default weight."""
    ngrams = student.decoder.ngrams
    tokens = 0
    lengths = np.zeros(len(_BONUSES))
    if ngrams is None or (guide := ngrams.guide) is None:
        return
    bonuses = ngrams.cross_entropy() + np.array(_BONUSES)
    with evaluating(student):
        for own, found, count in _decoded(student, sources, wanted):
            tokens += count
            arrays = [x.cpu().numpy() for x in (own, found.candidates, found.scores)]
            for i, bonus in enumerate(bonuses):
                outputs = guide._replace(bonus=bonus).search(np, WEIGHT, *arrays)[0]
                lengths[i] += ((outputs > PAD) & (np.diff(outputs, prepend=BOS) != 0)).sum()
    best = _nearest(lengths / max(tokens, 1), WEIGHT * np.array(_BONUSES))
    ngrams.set_bonus(bonuses[best])
    if tokens:
        text = "an n-gram bonus of %.2f gives %.3f of the targets' length"
        logger.info(text, bonuses[best], lengths[best] / tokens)


def _nearest(shares: np.ndarray, costs: np.ndarray) -> int:
    return int((abs(shares - 1) + _LEAST_GAIN * abs(costs)).argmin())


def _decoded(
    student: FertilityTransformer, sources: Sequence[Row], wanted: np.ndarray
) -> Iterator[tuple[Tensor, Choices, int]]:
    """Some [batch, source] tokens at a time, their default decoding, and its wanted length."""
    stages = StudentStages(student)
    traits = stages.traits
    rule = traits.rules.index(Decoding().suiting(traits).fertility_decoding)
    for lines, _ in by_length(list(map(len, sources)), _TOKENS):
        tokens = torch.from_numpy(padded([sources[i] for i in lines])).to(
            student.decoder.bans.device
        )
        *encoded, _, copies = stages.encode(tokens, rule, traits.spare_copies, traits.target_limit)
        sizes = copies.sum(dim=1).cpu().numpy()
        # An untrained predictor asks for some 25 copies a token, which no penalty can mend.
        (sane,) = np.nonzero(sizes <= _MOST_ROOM * wanted[lines])
        for micro_batch, width in by_length(sizes[sane], _TOKENS):
            rows = torch.from_numpy(sane[micro_batch]).to(copies.device)
            found = stages.decode_all(
                tokens, encoded[0], encoded[1], rows, copies[rows], width, 0.0
            )
            yield tokens[rows], found, int(wanted[lines[sane[micro_batch]]].sum())


def _lengths(logits: Tensor, real: Tensor, penalties: Tensor) -> Tensor:
    """The tokens that [batch, width, vocabulary] logits give in all, under each penalty."""
    peaks, words = logits[..., UNK:].max(dim=2)
    wins = logits[..., BOS] - peaks >= penalties[:, None, None]  # [penalties, batch, width]
    inner = torch.arange(real.size(1), device=real.device) < real.sum(dim=1, keepdim=True) - 1
    outputs = (words + UNK).where(inner & ~wins, BOS)
    written = ~is_filler(outputs.flatten(0, 1), BOS)
    return written.view(len(penalties), -1).sum(dim=1) + len(real)  # With end-of-sentence.
