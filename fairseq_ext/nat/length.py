"""Making a student with a blank write as much as its teacher.

Where it is unsure of the word, the blank is often the likeliest single symbol, so it would write
too little. A penalty on the blank makes up for that. Its value needs no references.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from fairseq_ext.nat.engines.stages import StudentStages
from fairseq_ext.nat.student.encoder import Encoded
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.ops.stretching import is_filler
from fairseq_ext.runtime.batching import Row, padded
from fairseq_ext.runtime.engine import BOS, PAD, UNK
from fairseq_ext.training.modes import evaluating

logger = logging.getLogger(__name__)

SENTENCES = 2000
_BATCH = 32
_PENALTIES = [step / 20 for step in range(-60, 61)]
_LEAST_GAIN = 0.005
"""The share of the length that a unit of penalty must mend. A student that is sure of its blanks,
as between digits, would otherwise be pushed into errors for the last few tokens."""


def fit_length(student: FertilityTransformer, sources: Sequence[Row], tokens: int) -> None:
    """Set the penalty that brings the sources' translations nearest to so many tokens."""
    decoder, sources = student.decoder, sorted(sources, key=len)
    assert decoder.blank_penalty is not None
    penalties = torch.tensor(_PENALTIES, device=decoder.blank_penalty.device)
    with evaluating(student):
        batches = (sources[i : i + _BATCH] for i in range(0, len(sources), _BATCH))
        lengths = torch.stack([_lengths(student, rows, penalties) for rows in batches]).sum(dim=0)
    best = int(((lengths / tokens - 1).abs() + _LEAST_GAIN * penalties.abs()).argmin())
    decoder.blank_penalty.fill_(_PENALTIES[best])
    share = int(lengths[best]) / tokens
    logger.info(
        "a blank penalty of %.2f gives %.3f of the targets' length", _PENALTIES[best], share
    )


def _lengths(student: FertilityTransformer, sources: Sequence[Row], penalties: Tensor) -> Tensor:
    """The tokens that these sources get in all, under each penalty. One pass tells them all."""
    stages, tokens = StudentStages(student), torch.from_numpy(padded(sources)).to(penalties.device)
    traits = stages.traits
    rule, room = traits.rules.index("running"), (traits.spare_copies, traits.target_limit)
    states, embeddings, _, copies = stages.encode(tokens, rule, *room)
    encoded = Encoded(states, embeddings, tokens != PAD)
    features, real = student.decoder(encoded, copies, int(copies.sum(dim=1).max()))
    logits = student.decoder.logits(features)
    peaks, words = logits[..., UNK:].max(dim=2)
    wins = logits[..., BOS] - peaks >= penalties[:, None, None]  # [penalties, batch, width]
    inner = torch.arange(real.size(1), device=real.device) < real.sum(dim=1, keepdim=True) - 1
    outputs = (words + UNK).where(inner & ~wins, BOS)
    written = ~is_filler(outputs.flatten(0, 1), BOS)
    return written.view(len(penalties), -1).sum(dim=1) + len(sources)
