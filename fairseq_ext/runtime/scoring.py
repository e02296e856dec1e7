"""The teacher's log-probabilities of given translations, on any engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fairseq_ext.errors import overflow
from fairseq_ext.runtime.batching import Row, micro_batches, padded, select
from fairseq_ext.runtime.engine import CPU_MICRO_BATCH, PAD, Engine


def read_sources(teacher: Engine, tokens: np.ndarray) -> dict[str, Any]:
    """What the teacher's other stages need of [sentences, source] tokens."""
    return {"tokens": tokens, "memory": teacher.run("read", tokens=tokens)[0]}


def teacher_scores(
    teacher: Engine,
    encoded: dict[str, Any],
    sentences: np.ndarray,
    rows: Sequence[Row],
    width: int | None = None,
) -> list[np.ndarray]:
    """The log-probabilities of each row's tokens, as a translation of its sentence."""
    outputs = padded(rows, width)
    places = np.arange(outputs.shape[1]) + np.zeros_like(outputs)
    given = {"places": places, "past": encoded["memory"][:, :0][sentences], "unkpen": 0.0}
    (scores,) = teacher.run("rank", **select(encoded, sentences), outputs=outputs, **given)
    if np.isnan(scores[outputs != PAD]).any():
        raise overflow("the teacher")
    return [found[: len(row)] for found, row in zip(scores, rows, strict=True)]


def mean_log_prob(teacher: Engine, sources: Sequence[Row], outputs: Sequence[Row]) -> float | None:
    """The teacher's, for a token of the outputs. Pairs that are too long for it are left out."""
    limits, total, tokens = teacher.traits, 0.0, 0
    pairs = [
        (source, output)
        for source, output in zip(sources, outputs, strict=True)
        if len(source) <= limits.source_limit and len(output) <= limits.target_limit
    ]
    lengths = np.array([max(map(len, pair)) for pair in pairs])
    for micro_batch, _ in micro_batches(lengths, CPU_MICRO_BATCH):
        read, written = zip(*(pairs[i] for i in micro_batch), strict=True)
        encoded = read_sources(teacher, padded(read))
        for scores in teacher_scores(teacher, encoded, np.arange(len(micro_batch)), written):
            total, tokens = total + float(scores.sum()), tokens + len(scores)
    return total / tokens if tokens else None
