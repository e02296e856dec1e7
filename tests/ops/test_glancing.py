import torch

from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.glancing import reveal_targets


def test_targets_are_revealed_evenly_and_in_proportion_to_the_errors():
    torch.manual_seed(0)
    targets = torch.tensor([[4, 5, 6, 7, 8], [4, 5, 6, 7, NO_TOKEN], [4, 5, 6, 7, 8]])
    guesses = torch.tensor([[9, 9, 9, 9, 8], [9, 9, 9, 7, NO_TOKEN], [4, 5, 6, 7, 8]])
    shown = reveal_targets(guesses.repeat(2000, 1), targets.repeat(2000, 1), 0.5).view(2000, 3, 5)
    assert ((shown == targets) | (shown == NO_TOKEN)).all()
    assert ((shown >= 0).sum(dim=2) == torch.tensor([2, 1, 0])).all()
    expected = torch.tensor([[0.4] * 5, [0.25] * 4 + [0], [0] * 5])
    torch.testing.assert_close((shown >= 0).float().mean(dim=0), expected, atol=0.04, rtol=0)
