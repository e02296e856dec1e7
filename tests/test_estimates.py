"""The intervals of means and of counts, and the paired test."""

import itertools

import numpy as np
import pytest

from fairseq_ext.estimates import bootstrap_mean, count_distinct, paired_p


def test_a_count_has_the_jackknifes_interval():
    texts = [[1, 2, 2], [2, 3, 4, 5], [5], [6, 1]]
    others = (texts[:i] + texts[i + 1 :] for i in range(len(texts)))
    without = np.array([len({token for text in rest for token in text}) for rest in others])
    deviation = np.sqrt(3 / 4 * ((without - without.mean()) ** 2).sum())
    found = count_distinct(texts)
    assert found.value == 6
    assert found.interval == pytest.approx((6 - 1.96 * deviation, 6 + 1.96 * deviation))
    assert count_distinct(texts[:1]) == (2, None, None)


def test_the_interval_holds_the_expected_count_of_zipfs_tokens():
    random = np.random.default_rng(0)
    found = [count_distinct(random.zipf(1.5, (60, 30)).tolist()) for _ in range(300)]
    counts = [one.value for one in found]
    intervals = [one.interval for one in found]
    covered = np.mean([low <= np.mean(counts) <= high for low, high in intervals])
    assert covered >= 0.93
    assert np.mean([high - low for low, high in intervals]) < 1.6 * 2 * 1.96 * np.std(counts)


def test_the_interval_of_a_mean_is_as_wide_as_theory_says():
    values = np.random.default_rng(0).normal(5, 2, 400)
    low, high = bootstrap_mean(values, np.ones(400)).interval
    assert low < values.mean() < high
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)


def test_the_paired_test_matches_all_swaps():
    first, second = np.random.default_rng(0).integers(1, 9, (2, 2, 8))  # Sums and counts
    first[0] += 7

    def gap(swaps):
        first_sum, first_count = np.where(swaps, second, first).sum(axis=1)
        second_sum, second_count = np.where(swaps, first, second).sum(axis=1)
        return abs(first_sum / first_count - second_sum / second_count)

    gaps = np.array([gap(swaps) for swaps in itertools.product([False, True], repeat=8)])
    exact = (gaps >= gaps[0] - 1e-12).mean()
    assert 0.01 < exact < 0.6
    found = paired_p(bootstrap_mean(*first), bootstrap_mean(*second))
    assert found == pytest.approx(exact, abs=0.015)
