import torch

from fairseq_ext.ops.spare import spare_copies


def test_spare_copies():
    fertilities = torch.tensor([[0, 2, 1, 1, 1], [3, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
    real = torch.arange(5) < torch.tensor([5, 2, 1, 3])[:, None]
    expected = [[1, 2, 2, 1, 1], [4, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]]
    assert spare_copies(fertilities, real, 0.5, 99).tolist() == expected
    assert spare_copies(fertilities, real, 0.5, 5)[0].tolist() == [1, 2, 1, 0, 1]
