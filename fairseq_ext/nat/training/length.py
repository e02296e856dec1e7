"""Making a student with a blank write as much as its teacher.

Where it is unsure of the word, the blank is often the likeliest single symbol, so it would write
too little. A penalty on the blank makes up for that. N-grams charge for every token, and a bonus
makes up for them. Neither value needs references.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.nat.engines.stages import StudentStages
from fairseq_ext.nat.student.decoder import Choices
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.training.dataset import PairDataset
from fairseq_ext.ops.ctc import is_filler
from fairseq_ext.runtime.batching import Row, by_length, padded
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.search.guidance import WEIGHT
from fairseq_ext.tokenization.special_ids import BOS, PAD, UNK
from fairseq_ext.training.modes import evaluating

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 1024
_MAX_COPIES_PER_TARGET_TOKEN = 8
_PENALTIES = [step / 20 for step in range(-60, 61)]
"""Those that are tried: from -3 to 3 nats."""
_EXTRA_BONUSES = [step / 2 for step in range(-2, 7)]
"""From -1 to 3 nats, above the bonus with which an average bigram of the training text is free."""
_LEAST_GAIN = 0.005
"""The share of the length that a unit of penalty must mend. A student that is sure of its blanks,
as between digits, would otherwise be pushed into errors for the last few tokens."""


class _DecodedBatch(NamedTuple):
    sources: Tensor
    """[batch, source]"""
    choices: Choices
    target_tokens: int
    """How many tokens its translations should have in all."""


def fit_length(student: FertilityTransformer, pairs: PairDataset) -> None:
    """Decode a sample of the training text, and store what gives it the right length."""
    if not student.decoder.variant.blank:
        return
    sources, target_lengths = pairs.sample_lengths(student.max_positions())
    fit_penalty(student, sources, target_lengths)
    fit_bonus(student, sources, target_lengths)


def fit_penalty(
    student: FertilityTransformer, sources: Sequence[Row], target_lengths: np.ndarray
) -> None:
    """Set the blank's penalty, so that the translations are as long as the targets in all."""
    blank_penalty = student.decoder.blank_penalty
    assert blank_penalty is not None
    penalties = torch.tensor(_PENALTIES, device=blank_penalty.device)
    target_tokens = 0
    written_tokens = np.zeros(len(_PENALTIES))
    with evaluating(student):
        for batch in _decode_in_batches(student, sources, target_lengths):
            target_tokens += batch.target_tokens
            written_tokens += _count_under_penalties(batch.choices, penalties).cpu().numpy()
    if not target_tokens:
        return

    ratios = written_tokens / target_tokens
    best = _best_trade_off(ratios, np.array(_PENALTIES))
    penalty = _PENALTIES[best]
    blank_penalty.fill_(penalty)
    logger.info("a blank penalty of %.2f gives %.3f of the targets' length", penalty, ratios[best])


def fit_bonus(
    student: FertilityTransformer, sources: Sequence[Row], target_lengths: np.ndarray
) -> None:
    """Set the n-grams' bonus, so that guided translations are as long as the targets in all.

    They are decoded with the present penalty on the blank, and the n-grams' default weight.
    """
    ngrams = student.decoder.ngrams
    if ngrams is None:
        return
    guide = ngrams.guide
    if guide is None:
        return

    bonuses = ngrams.cross_entropy() + np.array(_EXTRA_BONUSES)
    target_tokens = 0
    written_tokens = np.zeros(len(bonuses))
    with evaluating(student):
        for batch in _decode_in_batches(student, sources, target_lengths):
            target_tokens += batch.target_tokens
            source_tokens = batch.sources.cpu().numpy()
            candidates = batch.choices.candidates.cpu().numpy()
            scores = batch.choices.scores.cpu().numpy()
            for index, bonus in enumerate(bonuses):
                trial = guide._replace(bonus=bonus)
                outputs = trial.search(np, WEIGHT, source_tokens, candidates, scores).tokens
                written_tokens[index] += _count_written(outputs)

    ratios = written_tokens / max(target_tokens, 1)
    best = _best_trade_off(ratios, WEIGHT * np.array(_EXTRA_BONUSES))
    ngrams.set_bonus(bonuses[best])
    if target_tokens:
        logger.info(
            "an n-gram bonus of %.2f gives %.3f of the targets' length", bonuses[best], ratios[best]
        )


def _best_trade_off(length_ratios: np.ndarray, shifts: np.ndarray) -> int:
    """Return the trial whose length is nearest to the targets', for the least shift of scores."""
    costs = abs(length_ratios - 1) + _LEAST_GAIN * abs(shifts)
    return int(costs.argmin())


def _decode_in_batches(
    student: FertilityTransformer, sources: Sequence[Row], target_lengths: np.ndarray
) -> Iterator[_DecodedBatch]:
    """Decode the sources with the student's default rule, leaving out hopelessly long outputs."""
    stages = StudentStages(student)
    traits = stages.traits
    rule = traits.rules.index(Decoding().for_student(traits).fertility_decoding)
    device = next(student.parameters()).device
    source_lengths = [len(source) for source in sources]
    for lines, _ in by_length(source_lengths, _BATCH_TOKENS):
        tokens = torch.from_numpy(padded([sources[line] for line in lines])).to(device)
        encoded = stages.encode_source(tokens, rule, traits.spare_copies, traits.target_limit)
        copies = encoded.copies
        widths = copies.sum(dim=1).cpu().numpy()
        wanted_lengths = target_lengths[lines]
        # An untrained predictor asks for some 25 copies a token, which no penalty can mend.
        sane_rows = np.flatnonzero(widths <= _MAX_COPIES_PER_TARGET_TOKEN * wanted_lengths)
        for micro_batch, width in by_length(widths[sane_rows], _BATCH_TOKENS):
            host_rows = sane_rows[micro_batch]
            rows = torch.from_numpy(host_rows).to(device)
            choices = stages.decode_copies(
                tokens, encoded.states, encoded.embeddings, rows, copies[rows], width, unkpen=0.0
            )
            yield _DecodedBatch(tokens[rows], choices, int(wanted_lengths[host_rows].sum()))


def _count_written(outputs: np.ndarray) -> int:
    """Count the tokens of [batch, width] outputs that are no blank, padding or repeat."""
    is_token = outputs > PAD
    is_new = np.diff(outputs, prepend=BOS) != 0
    return int((is_token & is_new).sum())


def _count_under_penalties(choices: Choices, penalties: Tensor) -> Tensor:
    """Count the tokens that a batch would give in all, under each of the [penalties]."""
    logits = choices.logits
    batch, width = choices.outputs.shape
    word_logits, words = logits[..., UNK:].max(dim=2)  # Words are all from `<unk>` on.
    words = words + UNK
    blank_lead = logits[..., BOS] - word_logits
    blank_wins = blank_lead >= penalties[:, None, None]  # [penalties, batch, width]

    lengths = (choices.outputs != PAD).sum(dim=1, keepdim=True)
    is_before_end = torch.arange(width, device=logits.device) < lengths - 1
    outputs = torch.where(is_before_end & ~blank_wins, words, BOS)
    is_written = ~is_filler(outputs.flatten(0, 1), BOS)
    word_counts = is_written.view(len(penalties), -1).sum(dim=1)
    return word_counts + batch  # Each row has its end-of-sentence too.
