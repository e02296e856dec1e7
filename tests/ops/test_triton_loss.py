"""The kernels run on a GPU if there is one, and else in Triton's interpreter."""

import math

import pytest
import torch

from fairseq_ext import ops
from fairseq_ext.ops import triton_loss
from tests import twins
from tests.support import assert_same_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def fused(features, weight, targets, candidates, **settings):
    tensors = (tensor.to(DEVICE) for tensor in (features, weight, targets, candidates))
    return ops.linear_unlikelihood_loss(*tensors, triton=True, **settings).loss.cpu()


@pytest.mark.parametrize(
    ("scale", "smoothing", "dtype"),
    [(1, 0, torch.float32), (1, 0.1, torch.float32), (30, 0, torch.float32), (1, 0.1, torch.half)],
)
def test_matches_a_loop(monkeypatch, scale, smoothing, dtype):
    monkeypatch.setattr(triton_loss, "BLOCK", 4)  # The last of three blocks is cut short.
    torch.manual_seed(scale)
    features = (scale * torch.randn(2, 7, 5)).to(dtype).requires_grad_()
    weight = (torch.randn(11, 5) / 2).to(dtype).requires_grad_()
    targets = torch.randint(11, (2, 7))
    targets[1, -1] = 3
    real = targets.masked_fill(targets == 3, -100)
    candidates = ops.context_candidates(targets, 3)
    ours = fused(features, weight, real, candidates, alpha=0.7, label_smoothing=smoothing)
    theirs = twins.token_loss(features.double() @ weight.double().T, targets, 3, 0.7, smoothing)
    assert_same_loss(ours, theirs, [features, weight], max(4 * torch.finfo(dtype).eps, 1e-4))


@pytest.mark.parametrize("height", [32.0, 32768.0])
def test_a_saturated_candidate_is_pushed_down(height):
    logits = torch.tensor([[height, -height, 0, 0]]).half().requires_grad_()
    loss = fused(logits, torch.eye(4).half(), torch.tensor([1]), torch.tensor([[0]]))
    loss.backward()
    assert loss.item() == pytest.approx(3 * height - math.log(2))
    torch.testing.assert_close(logits.grad.float(), torch.tensor([[2, -1, -0.5, -0.5]]))


def test_a_sure_target_keeps_its_small_gradient_in_half_precision():
    logits = torch.tensor([[0, 9.0, 0]]).half().requires_grad_()
    fused(logits, torch.eye(3).half(), torch.tensor([1]), torch.tensor([[-100]])).backward()
    assert logits.grad[0, 1].item() == pytest.approx(-2 / (math.exp(9) + 2), rel=2e-3)
