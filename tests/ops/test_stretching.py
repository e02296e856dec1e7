import pytest
import torch

from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.stretching import evenness, spare_copies, stretch
from tests.support import padded
from tests.twins import best_stretch


@pytest.mark.parametrize("seed", range(5))
def test_stretching_matches_an_enumeration(seed):
    torch.manual_seed(seed)
    rows, lengths = [[4, 5, 6, 7, 2], [8, 9, 2], [4, 2], [4, 5, 2], [2], []], [9, 7, 4, 3, 1, 0]
    scores, real = torch.randn(6, 9, 5), torch.arange(9) < torch.tensor(lengths)[:, None]
    found = stretch(scores, padded(rows, value=NO_TOKEN), real)
    expected = [best_stretch(*case) for case in zip(scores, rows, lengths, strict=True)]
    assert torch.equal(found, padded(expected, value=NO_TOKEN))


def test_the_prior_spreads_the_room_although_the_full_stop_scores_better():
    targets, real = torch.tensor([[4, 5, 6, 7, 2]]), torch.ones(1, 9, dtype=torch.bool)
    scores = torch.tensor([0, 0, 0, 0.2, 0]).expand(1, 9, 5)
    assert stretch(scores, targets, real).tolist() == [[4, 5, 6, 7, 7, 7, 7, 7, 2]]
    even = stretch(scores + evenness(targets, real), targets, real)
    assert even.tolist() == [[4, 4, 5, 5, 6, 6, 7, 7, 2]]


def test_spare_copies():
    fertilities = torch.tensor([[0, 2, 1, 1, 1], [3, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
    real = torch.arange(5) < torch.tensor([5, 2, 1, 3])[:, None]
    expected = [[1, 2, 2, 1, 1], [4, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]]
    assert spare_copies(fertilities, real, 0.5, 99).tolist() == expected
    assert spare_copies(fertilities, real, 0.5, 5)[0].tolist() == [1, 2, 1, 0, 1]
