"""The fertility sequences that noisy parallel decoding tries."""

import numpy as np

from fairseq_ext.runtime.search.decoding import Plan
from fairseq_ext.runtime.search.engine import EncodedSource, StudentEngine
from fairseq_ext.tokenization.special_ids import PAD

_DRAWS_AT_ONCE = 16  # Each is compared with every class of every source token.
_SEEDS = 2**32  # numpy takes no negative seed.


def propose_copies(
    student: StudentEngine, encoded: EncodedSource, plan: Plan, seed: int
) -> np.ndarray:
    """Return the [sentences, candidates, source] copies to try.

    They are those of the likeliest fertilities, or else the fertility rule's own and samples.
    """
    if plan.k_best:
        fertilities = likeliest_sequences(encoded.probabilities, plan.candidates)
        return student.count_copies(encoded, fertilities, plan.spare, plan.limit)

    samples = plan.candidates - 1
    uniforms = uniform_draws(encoded.tokens, samples, seed)
    copies = [encoded.copies[:, None]]
    for start in range(0, samples, _DRAWS_AT_ONCE):
        draws = uniforms[:, start : start + _DRAWS_AT_ONCE]
        fertilities = student.sample_fertilities(encoded, draws, plan.temperature)
        copies.append(student.count_copies(encoded, fertilities, plan.spare, plan.limit))
    return np.concatenate(copies, axis=1)


def uniform_draws(sources: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return [batch, count, source] numbers in [0, 1), for [batch, source] padded tokens.

    The seed and the sentence alone decide its draws.
    """
    batch, width = sources.shape
    draws = np.zeros((batch, count, width), np.float32)
    if count == 0:
        return draws
    for row, tokens in zip(draws, sources.tolist(), strict=True):
        sentence = [token for token in tokens if token != PAD]
        generator = np.random.default_rng([seed % _SEEDS, *sentence])
        row[:, : len(sentence)] = generator.random((count, len(sentence)), np.float32)
    return draws


def likeliest_sequences(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` most likely sequences, best first. If there are fewer, the best fills up.

    The positions are independent, so a beam of that size is exact.

    Args:
        probabilities: [batch, source, classes]

    Returns:
        [batch, at most `count`, source]
    """
    with np.errstate(divide="ignore"):
        scores, classes = _top_k(np.log(probabilities), count)
    batch, source, options = scores.shape
    rows = np.arange(batch)[:, None]
    totals = np.zeros((batch, 1), scores.dtype)  # [batch, beam]
    sequences = np.zeros((batch, 1, 0), np.int64)  # [batch, beam, positions so far]
    for position in range(source):
        extended = totals[:, :, None] + scores[:, None, position]  # [batch, beam, options]
        totals, choices = _top_k(extended.reshape(batch, -1), count)
        prefixes = sequences[rows, choices // options]
        added = classes[rows, position, choices % options]
        sequences = np.concatenate([prefixes, added[..., None]], axis=2)
    is_possible = totals[..., None] > -np.inf
    return np.where(is_possible, sequences, sequences[:, :1])


def _top_k(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the greatest values along the last axis, and their indices, as `torch.topk` does."""
    indices = np.argsort(-values, kind="stable")[..., :count]
    return np.take_along_axis(values, indices, -1), indices
