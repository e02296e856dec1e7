import pytest
import torch
import torch.nn.functional as F

from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.ctc import add_blank_copies, ctc_posteriors, without_fillers
from tests import twins
from tests.support import padded


@pytest.mark.parametrize("seed", range(4))
def test_the_sum_and_its_gradient_match_an_enumeration(seed):
    torch.manual_seed(seed)
    rows = [[4, 5, 5, 4, 2], [6, 6, 6, 2], [4, 2], [2], [2], []]
    lengths = [8, 6, 4, 3, 1, 0]
    logits = (4 * torch.randn(6, 8, 7) + 50 * torch.randn(6, 8, 1)).requires_grad_()
    targets = padded(rows, value=NO_TOKEN)
    real = torch.arange(8) < torch.tensor(lengths)[:, None]
    scores = logits.take_along_dim(F.pad(targets.clamp(min=0), (1, 0))[:, None], dim=2)
    total, shares = ctc_posteriors(scores, targets, real)

    cases = zip(logits, lengths, rows[:-1], strict=False)
    plain = torch.stack([twins.log_sum_of_alignments(x[:n], row) for x, n, row in cases])
    torch.testing.assert_close(total, F.pad(plain, (0, 1)))
    gradients = (torch.autograd.grad(x.sum(), logits) for x in (scores * shares, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_each_blank_gets_a_copy_of_the_token_that_has_its_place():
    targets = padded([[4, 5, 5, 5, 6, 6, 2], [4, 2], [7, 7, 2]], value=NO_TOKEN)
    fertilities = torch.tensor([[2, 0, 3, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0]])
    expected = [[2, 0, 5, 2, 1], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0]]
    assert add_blank_copies(fertilities, targets).tolist() == expected


def test_a_blank_keeps_equal_tokens_apart_and_is_dropped():
    outputs = torch.tensor([[0, 4, 4, 0, 0, 4, 5, 2], [4, 4, 4, 2, 1, 1, 1, 1]])
    assert without_fillers(outputs, 0, 1).tolist() == [[4, 4, 5, 2, *[1] * 4], [4, 2, *[1] * 6]]
