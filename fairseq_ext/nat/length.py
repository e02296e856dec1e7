"""Making a student with a blank write as much as its teacher.

Where it is unsure of the word, the blank is often the likeliest single symbol, so it would write
too little. A penalty on the blank makes up for that. Its value needs no references.
"""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.nat.engines.stages import StudentStages
from fairseq_ext.nat.pair_dataset import PairDataset
from fairseq_ext.nat.student.encoder import Encoded
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.ops.spare import is_filler
from fairseq_ext.runtime.batching import Row, padded, pieces
from fairseq_ext.runtime.decoding import Decoding
from fairseq_ext.runtime.engine import BOS, PAD, UNK
from fairseq_ext.training.modes import evaluating

logger = logging.getLogger(__name__)

SENTENCES = 2000
_TOKENS = 1024
_MOST_ROOM = 8
_PENALTIES = [step / 20 for step in range(-60, 61)]
_LEAST_GAIN = 0.005
"""The share of the length that a unit of penalty must mend. A student that is sure of its blanks,
as between digits, would otherwise be pushed into errors for the last few tokens."""


def fit_to_pairs(student: FertilityTransformer, pairs: PairDataset) -> None:
    lines = pairs.spread(SENTENCES, student.max_positions())
    fit_length(student, [pairs.src[i].numpy() for i in lines], pairs.tgt_sizes[lines])


def fit_length(student: FertilityTransformer, sources: Sequence[Row], wanted: np.ndarray) -> None:
    """Set the penalty that brings the sources' translations, in all, nearest to `wanted` tokens."""
    decoder, tokens = student.decoder, 0
    assert decoder.blank_penalty is not None
    penalties = torch.tensor(_PENALTIES, device=decoder.blank_penalty.device)
    lengths = torch.zeros_like(penalties, dtype=torch.long)
    with evaluating(student):
        for lines, _ in pieces(np.array(list(map(len, sources))), _TOKENS):
            encoded, copies = _encode(student, [sources[i] for i in lines])
            sizes = copies.sum(dim=1).cpu().numpy()
            # An untrained predictor asks for some 25 copies a token, which no penalty can mend.
            (sane,) = np.nonzero(sizes <= _MOST_ROOM * wanted[lines])
            tokens += int(wanted[lines[sane]].sum())
            for piece, width in pieces(sizes[sane], _TOKENS):
                rows = torch.from_numpy(sane[piece]).to(copies.device)
                features, real = decoder(encoded, copies[rows], width, rows)
                lengths += _lengths(decoder.logits(features), real, penalties)
    if not tokens:
        return
    best = int(((lengths / tokens - 1).abs() + _LEAST_GAIN * penalties.abs()).argmin())
    decoder.blank_penalty.fill_(penalty := _PENALTIES[best])
    share = int(lengths[best]) / tokens
    logger.info("a blank penalty of %.2f gives %.3f of the targets' length", penalty, share)


def _encode(student: FertilityTransformer, sources: Sequence[Row]) -> tuple[Encoded, Tensor]:
    """With the [batch, source] copies that decoding takes by default."""
    stages = StudentStages(student)
    traits = stages.traits
    tokens = torch.from_numpy(padded(sources)).to(student.decoder.bans.device)
    rule = traits.rules.index(Decoding().suiting(traits).fertility_decoding)
    states, embeddings, _, copies = stages.encode(
        tokens, rule, traits.spare_copies, traits.target_limit
    )
    return Encoded(states, embeddings, tokens != PAD), copies


def _lengths(logits: Tensor, real: Tensor, penalties: Tensor) -> Tensor:
    """The tokens that [batch, width, vocabulary] logits give in all, under each penalty."""
    peaks, words = logits[..., UNK:].max(dim=2)
    wins = logits[..., BOS] - peaks >= penalties[:, None, None]  # [penalties, batch, width]
    inner = torch.arange(real.size(1), device=real.device) < real.sum(dim=1, keepdim=True) - 1
    outputs = (words + UNK).where(inner & ~wins, BOS)
    written = ~is_filler(outputs.flatten(0, 1), BOS)
    return written.view(len(penalties), -1).sum(dim=1) + len(real)  # With end-of-sentence.
