import pytest
import torch

from fairseq_ext.ops import NO_TOKEN, context_candidates, repeat_mask
from fairseq_ext.ops.candidates import neighbor_candidates
from tests import twins


def listed(candidates):
    return [[sorted(set(c) - {NO_TOKEN}) for c in row] for row in candidates.tolist()]


def test_candidates_are_the_earlier_targets_of_the_same_row():
    found = context_candidates(torch.tensor([[5, 6, 5, 7], [8, 9, 0, 0]]), padding_idx=0)
    assert listed(found) == [[[], [5], [6], [5, 6]], [[], [8], [], []]]


@pytest.mark.parametrize("padding_idx", [0, 1, 4])
@pytest.mark.parametrize(
    "options", [{}, {"window": 0}, {"window": 3}, {"never": [2], "always": [3, 9, 9], "window": 4}]
)
def test_candidates_match_a_loop_and_count_each_token_once(padding_idx, options):
    targets = torch.randint(6, (5, 14), generator=torch.Generator().manual_seed(padding_idx))
    found = context_candidates(targets, padding_idx, **options).tolist()
    for row, ours in zip(targets.tolist(), found, strict=True):
        for t, tokens in enumerate(ours):
            expected = twins.candidates(row, t, padding_idx, **options)
            assert sorted(c for c in tokens if c != NO_TOKEN) == sorted(expected)


def test_senseless_sizes_are_refused():
    tokens = torch.ones(1, 3, dtype=torch.long)
    with pytest.raises(ValueError, match="window"):
        context_candidates(tokens, window=-1)
    with pytest.raises(ValueError, match="n-gram"):
        repeat_mask(tokens, 0)


def test_a_window_narrows_the_candidates():
    assert context_candidates(torch.arange(5000)[None], window=7).shape == (1, 5000, 7)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 1)])
def test_rows_too_short_for_a_candidate(shape):
    found = context_candidates(torch.ones(shape, dtype=torch.long))
    assert found.shape[:2] == shape and (found == NO_TOKEN).all()


def test_the_neighbours_that_differ_are_candidates_once():
    found = neighbor_candidates(torch.tensor([[4, 5, 4, 4, 6, NO_TOKEN], [7, 8, 9, 9, 9, 9]]))
    listed = [[sorted(c for c in one if c >= 0) for one in row] for row in found.tolist()]
    assert listed[0][:5] == [[5], [4], [5], [6], [4]]
    assert listed[1] == [[8], [7, 9], [8], [], [], []]
