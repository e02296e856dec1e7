import pytest
import torch

from fairseq_ext.ops.reward import expected_score
from tests.support import assert_same_loss


@pytest.mark.parametrize("rows", [1, 7, 600])
def test_the_fused_reward_matches_the_plain_one(rows):
    torch.manual_seed(rows)
    features, weight = (torch.randn(n, 5, requires_grad=True) for n in (rows, 11))
    scores = torch.randn(rows, 11).log_softmax(dim=1)
    plain = ((features @ weight.T).softmax(dim=1) * scores).sum(dim=1)
    summed, each = expected_score(features, weight, lambda chunk: scores[chunk])
    torch.testing.assert_close(each, plain.detach())
    assert_same_loss(3 * summed, 3 * plain.sum(), [features, weight])
