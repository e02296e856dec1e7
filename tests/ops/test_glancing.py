import torch

from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.candidates import neighbor_candidates
from fairseq_ext.ops.glancing import reveal


def test_targets_are_revealed_evenly_and_in_proportion_to_the_errors():
    torch.manual_seed(0)
    targets = torch.tensor([[4, 5, 6, 7, 8], [4, 5, 6, 7, NO_TOKEN], [4, 5, 6, 7, 8]])
    guesses = torch.tensor([[9, 9, 9, 9, 8], [9, 9, 9, 7, NO_TOKEN], [4, 5, 6, 7, 8]])
    shown = reveal(guesses.repeat(2000, 1), targets.repeat(2000, 1), 0.5).view(2000, 3, 5)
    assert ((shown == targets) | (shown == NO_TOKEN)).all()
    assert ((shown >= 0).sum(dim=2) == torch.tensor([2, 1, 0])).all()
    expected = torch.tensor([[0.4] * 5, [0.25] * 4 + [0], [0] * 5])
    torch.testing.assert_close((shown >= 0).float().mean(dim=0), expected, atol=0.04, rtol=0)


def test_the_neighbours_that_differ_are_candidates_once():
    found = neighbor_candidates(torch.tensor([[4, 5, 4, 4, 6, NO_TOKEN], [7, 8, 9, 9, 9, 9]]))
    listed = [[sorted(c for c in one if c >= 0) for one in row] for row in found.tolist()]
    assert listed[0][:5] == [[5], [4], [5], [6], [4]]
    assert listed[1] == [[8], [7, 9], [8], [], [], []]
