import pytest
import torch

from fairseq_ext.ops.divergence import frequency_divergence, kl_divergence
from tests.support import assert_same_loss


def test_kl_divergence_leaves_one_token_out():
    torch.manual_seed(0)
    reference = torch.randn(2, 5)
    logits = torch.randn(2, 5, requires_grad=True)
    plain = sum(
        (p.softmax(0) * (p.log_softmax(0) - q.log_softmax(0))).sum()
        for p, q in ((reference[0], logits[0]), (reference[1, 1:], logits[1, 1:]))
    )
    assert_same_loss(kl_divergence(reference, logits, torch.tensor([-1, 0])).sum(), plain, [logits])


@pytest.mark.parametrize(
    ("other", "bits"), [([2, 2, 0, 0], 0), ([0, 0, 5, 1], 1), ([0, 3, 3, 0], 0.5)]
)
def test_frequency_divergence(other, bits):
    found = frequency_divergence(torch.tensor([1, 1, 0, 0]), torch.tensor(other))
    assert found == pytest.approx(bits, abs=1e-6)
