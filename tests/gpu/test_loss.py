"""The fused loss on a GPU: its launches, its half precision, and its fallback."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fairseq_ext import ops
from fairseq_ext.gpu.guard import fast_paths, relative_difference
from fairseq_ext.ops import chunks, triton_loss
from fairseq_ext.ops.ctc import TRITON_CTC, ctc_posteriors
from fairseq_ext.ops.reward import expected_score
from tests.gpu.card import IS_REAL, counting, on_gpu


def problem(shape, words, width=8, dtype=torch.float32):
    torch.manual_seed(0)
    features = torch.randn(*shape, width)
    weight = torch.randn(words, width)
    return features.to(dtype), weight.to(dtype), torch.randint(words, shape)


def fused(features, weight, targets, device="cuda", **settings):
    inputs = [x.detach().to(device, non_blocking=True).requires_grad_() for x in (features, weight)]
    targets = targets.to(device, non_blocking=True)
    candidates = ops.ContextCandidates(targets, always=[0])
    loss = ops.linear_unlikelihood_loss(*inputs, targets, candidates, **settings).loss
    loss.backward()
    return loss.detach(), inputs[0].grad, inputs[1].grad


def gap(found, expected):
    return max(relative_difference(x.cpu(), y) for x, y in zip(found, expected, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("words", [21, 32])
def test_chunks_of_padded_rows_add_up(monkeypatch, dtype, words):
    monkeypatch.setattr(chunks, "GPU_BYTES", 1)
    monkeypatch.setattr(chunks, "_ALIGNMENT", 4)
    given = problem((2, 7), words, dtype=dtype)
    expected = fused(given[0].double(), given[1].double(), given[2], "cpu", label_smoothing=0.1)
    with on_gpu():
        assert gap(fused(*given, label_smoothing=0.1), expected) < max(
            4 * torch.finfo(dtype).eps, 1e-5
        )


@pytest.mark.skipif(not IS_REAL, reason="Triton's interpreter would take minutes")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_of_many_blocks(dtype):
    features, weight, targets = problem((1, 2500), 50257, 64, dtype)
    targets %= 3000
    expected = fused(features.double(), weight.double() / 4, targets)
    found = fused(features, weight / 4, targets)
    assert gap(found, [x.cpu() for x in expected]) < max(4 * torch.finfo(dtype).eps, 1e-4)


def test_a_chunk_takes_few_launches_and_no_wait(monkeypatch):
    given = problem((2, 4), 16, dtype=torch.float16)
    counts = []
    monkeypatch.setattr(chunks, "_ALIGNMENT", 4)
    with on_gpu():
        for size in (2**30, 1):  # One chunk, and two.
            monkeypatch.setattr(chunks, "GPU_BYTES", size)
            fused(*given)
            with counting() as seen:
                fused(*given)
            assert seen.waits == []
            counts.append(seen.launches)
    assert 0 < counts[1] - counts[0] <= 12


def zipf_problem(words=20_000):
    """Rare words have probabilities that fp16 can hold only after scaling."""
    features, weight, _ = problem((12,), words)
    features[:, 0] = 1
    weight[:, 0] = -2 * torch.arange(1, words + 1).log()
    weight[:, 1:] /= 10
    return features.half(), weight.half(), torch.randint(20, (12,))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("scale", [128, 1024])
def test_fp16_keeps_the_gradient_of_rare_words_under_a_loss_scale(device, autocast, scale):
    features, weight, targets = zipf_problem()
    exact = weight.double().requires_grad_()
    (scale * F.cross_entropy(features.double() @ exact.T, targets, reduction="sum")).backward()

    def gradient(loss_of):
        x, w = (v.to(device, torch.float32 if autocast else v.dtype) for v in (features, weight))
        w = w.clone().requires_grad_()
        with torch.autocast(device, torch.float16, enabled=autocast):
            loss = loss_of(x, w, targets.to(device))
        (scale * loss).backward()
        return w.grad.cpu()

    with on_gpu():
        stock = gradient(lambda x, w, y: F.cross_entropy((x @ w.T).float(), y, reduction="sum"))
        ours = gradient(lambda x, w, y: ops.linear_unlikelihood_loss(x, w, y, None).loss)
    rare = slice(10_000, None)
    assert stock[rare].any(dim=1).all() and ours.any(dim=1).all()
    assert relative_difference(ours[rare], exact.grad[rare]) <= 1.1 * relative_difference(
        stock[rare], exact.grad[rare]
    )


def test_fp16_keeps_the_rewards_gradient_of_rare_words():
    features, weight, _ = zipf_problem()
    scores = torch.randn(len(features), len(weight))
    exact = weight.double().requires_grad_()
    ours = weight.clone().requires_grad_()
    (128 * ((features.double() @ exact.T).softmax(dim=1) * scores).sum()).backward()
    (128 * expected_score(features, ours, scores.__getitem__)[0]).backward()
    assert relative_difference(ours.grad[10_000:], exact.grad[10_000:]) < 0.05


def test_too_large_a_loss_scale_still_overflows():
    features, weight, targets = zipf_problem(100)
    loss = ops.linear_unlikelihood_loss(features, weight.requires_grad_(), targets, None).loss
    (2.0**20 * loss).backward()
    assert not weight.grad.isfinite().all()


def test_a_token_outside_the_vocabulary_spoils_the_loss():
    features, weight, targets = problem((1, 3), 16)
    with on_gpu():
        assert fused(features, weight, targets + 16, triton=True)[0].isnan()


def wrong(logits, *arguments, stock=triton_loss.loss_in_place):
    sums = stock(logits, *arguments)
    logits.mul_(1.5)
    return sums


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(wrong, "off the reference by 0.5"), (RuntimeError("no\ncompiler"), "RuntimeError: no")],
)
def test_a_faulty_kernel_is_named_once_and_left(fallbacks, kernel, cause):
    given = problem((2, 5), 16)
    expected = fused(*given, "cpu")
    with on_gpu(), mock.patch.object(triton_loss, "loss_in_place", side_effect=kernel) as faulty:
        with fast_paths(False):
            assert gap(fused(*given), expected) < 1e-5 and not faulty.called
        assert gap(fused(*given), expected) < 1e-5 and gap(fused(*given), expected) < 1e-5
    assert faulty.call_count == 1
    assert fallbacks.pop() == f"the Triton loss failed, so the slower plain path runs ({cause})"


@pytest.mark.parametrize("seed", range(3))
def test_the_sum_over_alignments_is_the_cpus(seed):
    torch.manual_seed(seed)
    size = 200 if IS_REAL else 6
    tokens = torch.tensor([0, 1, 1, 2, size, *torch.randint(2, size, (2,))])
    outputs = 2 * tokens - torch.tensor([0, 1, 0, 2, 0, 1, 2])
    targets = torch.randint(4, 7, (7, size)).masked_fill(
        torch.arange(size) == tokens[:, None] - 1, 2
    )
    targets = targets.masked_fill(torch.arange(size) >= tokens[:, None], -100)
    scores = (5 * torch.randn(7, 2 * size, 7)).take_along_dim(
        F.pad(targets.clamp(min=0), (1, 0))[:, None], 2
    )
    given = scores, targets, torch.arange(2 * size) < outputs[:, None]
    expected = ctc_posteriors(*given)
    with on_gpu():
        found = [x.cpu() for x in ctc_posteriors(*(x.cuda() for x in given))]
    torch.testing.assert_close(found, list(expected), atol=2e-3, rtol=1e-4)
    assert TRITON_CTC.findings
