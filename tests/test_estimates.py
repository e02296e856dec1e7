"""The interval of a count of distinct tokens."""

import numpy as np
import pytest

from fairseq_ext.estimates import distinct


def test_a_count_has_the_jackknifes_interval():
    texts = [[1, 2, 2], [2, 3, 4, 5], [5], [6, 1]]
    others = (texts[:i] + texts[i + 1 :] for i in range(len(texts)))
    without = np.array([len({token for text in rest for token in text}) for rest in others])
    deviation = np.sqrt(3 / 4 * ((without - without.mean()) ** 2).sum())
    found = distinct(texts)
    assert found.value == 6
    assert found.interval == pytest.approx((6 - 1.96 * deviation, 6 + 1.96 * deviation))
    assert distinct(texts[:1]) == (2, None, None)


def test_the_interval_holds_the_expected_count_of_zipfs_tokens():
    random = np.random.default_rng(0)
    found = [distinct(random.zipf(1.5, (60, 30)).tolist()) for _ in range(300)]
    counts = [one.value for one in found]
    covered = np.mean([low <= np.mean(counts) <= high for _, (low, high), _ in found])
    assert covered >= 0.93
    assert np.mean([high - low for _, (low, high), _ in found]) < 1.6 * 2 * 1.96 * np.std(counts)
