"""The fertility sequences that noisy parallel decoding tries."""

import numpy as np

from fairseq_ext.tokenization.special_ids import PAD


def uniform_draws(sources: np.ndarray, count: int, seed: int) -> np.ndarray:
    """[batch, count, source] numbers in [0, 1), for [batch, source] tokens padded on the right.

    The seed and the sentence alone decide its draws.
    """
    draws = np.zeros((len(sources), count, sources.shape[1]), np.float32)
    if count == 0:
        return draws
    for row, tokens in zip(draws, sources.tolist(), strict=True):
        sentence = [token for token in tokens if token != PAD]
        generator = np.random.default_rng([seed % 2**32, *sentence])
        row[:, : len(sentence)] = generator.random((count, len(sentence)), np.float32)
    return draws


def likeliest_sequences(probabilities: np.ndarray, count: int) -> np.ndarray:
    """The `count` most likely sequences, best first. Where there are fewer, the best one fills up.

    The positions are independent, so a beam of that size is exact.

    Args:
        probabilities: [batch, source, classes]

    Returns:
        [batch, at most `count`, source]
    """

    def best(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = np.argsort(-values, kind="stable")[..., :count]
        return np.take_along_axis(values, places, -1), places

    with np.errstate(divide="ignore"):
        scores, classes = best(np.log(probabilities))
    batch, source, options = scores.shape
    rows = np.arange(batch)[:, None]
    totals = np.zeros((batch, 1), scores.dtype)
    found = np.zeros((batch, 1, 0), np.int64)
    for position in range(source):
        totals, places = best((totals[:, :, None] + scores[:, None, position]).reshape(batch, -1))
        added = classes[rows, position, places % options]
        found = np.concatenate([found[rows, places // options], added[..., None]], axis=2)
    return np.where(totals[..., None] > -np.inf, found, found[:, :1])
