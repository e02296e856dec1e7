"""The maths, on plain tensors. The names in `__all__` are public."""

from fairseq_ext.ops.candidates import ContextCandidates, context_candidates
from fairseq_ext.ops.loops import loop_mask
from fairseq_ext.ops.padding import NO_TOKEN
from fairseq_ext.ops.pairwise import pairwise_unlikelihood_loss
from fairseq_ext.ops.repetition import repeat_mask, seq_rep
from fairseq_ext.ops.unlikelihood import (
    LossTerms,
    linear_unlikelihood_loss,
    sequence_unlikelihood_loss,
    token_unlikelihood_loss,
    unlikelihood_loss,
)

__all__ = [
    "NO_TOKEN",
    "ContextCandidates",
    "LossTerms",
    "context_candidates",
    "linear_unlikelihood_loss",
    "loop_mask",
    "pairwise_unlikelihood_loss",
    "repeat_mask",
    "seq_rep",
    "sequence_unlikelihood_loss",
    "token_unlikelihood_loss",
    "unlikelihood_loss",
]
