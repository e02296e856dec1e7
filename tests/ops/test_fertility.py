from itertools import product

import pytest
import torch

from fairseq_ext.ops.fertility import (
    average_fertilities,
    copy_positions,
    make_decodable,
    running_fertilities,
    sample_fertilities,
    spare_copies,
    uniform_fertilities,
)


def test_copy_positions_match_a_loop():
    fertilities = torch.randint(4, (30, 6), generator=torch.Generator().manual_seed(0))
    positions, real = copy_positions(fertilities, 18)
    for row, found, mask in zip(fertilities.tolist(), positions, real, strict=True):
        assert found[mask].tolist() == [i for i, count in enumerate(row) for _ in range(count)]


def test_the_average_is_the_rounded_expectation():
    probabilities = torch.tensor([[0.45, 0.1, 0.45], [0.7, 0.3, 0.0], [0.0, 0.4, 0.6]])
    assert average_fertilities(probabilities).tolist() == [1, 0, 2]


def test_samples_follow_the_distribution():
    uniforms = (torch.arange(1000) / 1000)[None, :, None]
    drawn = sample_fertilities(torch.tensor([[[0.0, 0.25, 0.0, 0.75, 0.0]]]), uniforms)
    assert drawn.flatten().bincount(minlength=5).tolist() == [0, 250, 0, 750, 0]


@pytest.mark.parametrize(
    ("predicted", "length", "expected"),
    [
        ([2, 0, 1, 7, 7], 4, [2, 0, 1, 1, 0]),  # End-of-sentence gets 1, and padding 0.
        ([0, 0, 0, 0, 0], 4, [0, 1, 0, 1, 0]),  # The word least likely to be dropped stays.
        ([4, 4, 4, 4, 0], 5, [4, 1, 0, 0, 1]),  # The limit is 6.
        ([3, 3, 3, 3, 3], 1, [1, 0, 0, 0, 0]),  # An empty source.
    ],
)
def test_make_decodable(predicted, length, expected):
    p_zero = torch.tensor([[0.9, 0.6, 0.8, 0.1, 0.0]])
    found = make_decodable(torch.tensor([[predicted]]), p_zero, torch.tensor([length]), 6)
    assert found.tolist() == [[expected]]


@pytest.mark.parametrize(("words", "length"), list(product(range(1, 7), range(1, 9))))
def test_uniform_copies_follow_the_papers_formula(words, length):
    copied = [max(int(t * words / length + 0.5), 1) for t in range(1, length + 1)]
    expected = [*(copied.count(word) for word in range(1, words + 1)), 1]
    given = torch.tensor([[0, length, *[0] * (words - 1), 1, 0]])
    real = torch.tensor([[False, *[True] * (words + 1), False]])
    assert uniform_fertilities(given, real).tolist() == [[0, *expected, 0]]


def test_the_running_sum_keeps_the_expected_length():
    probabilities = torch.tensor([[0.6, 0.4, 0], [0.6, 0.4, 0], [0, 0.6, 0.4], [0, 0.6, 0.4]])
    assert running_fertilities(probabilities).tolist() == [0, 1, 1, 2]


def test_spare_copies():
    fertilities = torch.tensor([[0, 2, 1, 1, 1], [3, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
    real = torch.arange(5) < torch.tensor([5, 2, 1, 3])[:, None]
    expected = [[1, 2, 2, 1, 1], [4, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]]
    assert spare_copies(fertilities, real, 0.5, 99).tolist() == expected
    assert spare_copies(fertilities, real, 0.5, 5)[0].tolist() == [1, 2, 1, 0, 1]
