import math

import pytest
import torch
import torch.nn.functional as F

from fairseq_ext import ops
from tests import twins
from tests.support import assert_same_loss


def problem(seed, scale=2.0, shape=(3, 9), vocabulary=7):
    torch.manual_seed(seed)
    logits = scale * torch.randn(*shape, vocabulary, dtype=torch.float64)
    return logits.requires_grad_(), torch.randint(vocabulary, shape)


def test_a_literal_case():
    probabilities = torch.tensor([[[0.5, 0.25, 0.25], [0.75, 0.125, 0.125], [0.1, 0.1, 0.8]]])
    targets = torch.tensor([[0, 1, 2]])
    terms = ops.token_unlikelihood_loss(probabilities.log(), targets, alpha=0.5, padding_idx=2)
    assert terms.nll.item() == pytest.approx(-math.log(0.5) - math.log(0.125))
    assert terms.penalty.item() == pytest.approx(-math.log(0.25))
    assert terms.loss.item() == pytest.approx(terms.nll.item() + 0.5 * terms.penalty.item())


@pytest.mark.parametrize("scale", [0.1, 3.0, 300.0])
@pytest.mark.parametrize(
    ("padding_idx", "alpha", "smoothing"), [(0, 1.0, 0.0), (1, 0.3, 0.1), (5, 2.0, 0.0)]
)
def test_token_loss_matches_a_loop(scale, padding_idx, alpha, smoothing):
    logits, targets = problem(padding_idx, scale)
    ours = ops.token_unlikelihood_loss(
        logits, targets, alpha=alpha, padding_idx=padding_idx, label_smoothing=smoothing
    )
    theirs = twins.token_loss(logits, targets, padding_idx, alpha, smoothing)
    assert_same_loss(3 * ours.loss, 3 * theirs, [logits], 1e-9)


@pytest.mark.parametrize("on_amd", [False, True])
def test_the_fused_loss_is_the_same_by_either_matrix_library(on_amd, monkeypatch):
    monkeypatch.setattr(ops.products, "_MKL_IS_SLOW", on_amd)
    features, targets = problem(0, shape=(60, 9))  # More than one chunk of rows.
    inputs = [features.detach().float().requires_grad_(), torch.randn(7, 7, requires_grad=True)]
    ours = ops.linear_unlikelihood_loss(*inputs, targets, ops.context_candidates(targets)).loss
    theirs = ops.token_unlikelihood_loss(F.linear(*inputs), targets).loss
    assert_same_loss(ours, theirs, inputs, 1e-3)


def test_the_fused_loss_can_be_differentiated_again():
    features, targets = problem(0)
    weight = torch.randn(7, 7, dtype=torch.float64, requires_grad=True)
    loss = ops.linear_unlikelihood_loss(features, weight, targets, None).loss
    loss.backward(retain_graph=True)
    once = weight.grad.clone()
    weight.grad.mul_(10)
    loss.backward()
    torch.testing.assert_close(weight.grad, 11 * once)


def test_a_batch_is_the_sum_of_its_rows():
    logits, targets = problem(0)
    rows = [ops.token_unlikelihood_loss(logits[[i]], targets[[i]]).loss for i in range(3)]
    assert_same_loss(ops.token_unlikelihood_loss(logits, targets).loss, sum(rows), [logits], 1e-9)


def test_alpha_zero_is_cross_entropy():
    logits, targets = problem(1)
    ours = ops.token_unlikelihood_loss(logits, targets, alpha=0, padding_idx=1).loss
    theirs = F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=1, reduction="sum")
    assert_same_loss(ours, theirs, [logits], 1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("height", [32.0, 32768.0])
def test_a_saturated_candidate_is_pushed_down(dtype, height):
    logits = torch.tensor([[height, -height, 0, 0]], dtype=dtype, requires_grad=True)
    loss = ops.unlikelihood_loss(logits, torch.tensor([1]), torch.tensor([[0]])).loss
    loss.backward()
    assert loss.item() == pytest.approx(3 * height - math.log(2))
    torch.testing.assert_close(logits.grad.float(), torch.tensor([[2, -1, -0.5, -0.5]]))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("shape", [(1, 3), (3, 9), (61, 9)])  # The last spans three chunks.
def test_the_fused_projection_matches_a_loop(shape, smoothing):
    features, targets = problem(2, shape=shape, vocabulary=5)
    weight = torch.randn(11, 5, dtype=torch.float64, requires_grad=True)
    ours = ops.linear_unlikelihood_loss(
        features,
        weight,
        targets.masked_fill(targets == 3, ops.NO_TOKEN),
        ops.context_candidates(targets, 3),
        label_smoothing=smoothing,
    )
    theirs = twins.token_loss(features @ weight.T, targets, 3, smoothing=smoothing)
    assert_same_loss(ours.loss / 2, theirs / 2, [features, weight], 1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_fused_projection_in_half_precision(dtype):
    features, targets = problem(3, scale=1)
    features = features.detach().to(dtype).requires_grad_()
    weight = (torch.randn(7, 7) / 2).to(dtype).requires_grad_()
    ours = ops.linear_unlikelihood_loss(features, weight, targets, ops.context_candidates(targets))
    theirs = twins.token_loss(features.double() @ weight.double().T, targets, -1)
    assert_same_loss(ours.loss, theirs, [features, weight], 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("scale", [1.0, 200.0])
def test_sequence_loss_matches_a_loop(scale):
    logits, _ = problem(4, scale)
    tokens = logits.argmax(dim=2)
    mask = ops.repeat_mask(tokens, 1)
    theirs = -sum(twins.log_one_minus(logits[i, t], tokens[i, t]) for i, t in mask.nonzero())
    assert_same_loss(ops.sequence_unlikelihood_loss(logits, tokens, mask), theirs, [logits], 1e-9)


def test_no_marked_position_gives_a_zero_that_can_be_differentiated():
    logits, tokens = problem(5)
    loss = ops.sequence_unlikelihood_loss(logits, tokens, tokens < 0)
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def test_the_logits_are_left_as_they_were():
    logits, targets = problem(6)
    before = logits.detach().clone()
    ops.token_unlikelihood_loss(logits, targets).loss.backward()
    assert torch.equal(logits, before)


def test_shapes_that_differ_are_refused():
    logits, targets = problem(7)
    with pytest.raises(ValueError, match="same positions"):
        ops.token_unlikelihood_loss(logits[:, :-1], targets)
