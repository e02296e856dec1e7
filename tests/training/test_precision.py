"""Training in mixed precision."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fairseq_ext.ops.products import has_bfloat16, packed_linear, suits_onednn
from fairseq_ext.training.fast_cpu import fast_cpu
from tests.support import EOS, LM, STUDENT, TEACHER, batch, build, padded, random_rows

SEQ = ["--criterion", "unlikelihood_seq", "--ul-seq-rate", 1, "--ul-joint", "--ul-ngram", 1]
SEQ += ["--ul-prefix-length", 3, "--ul-continuation-length", 8]
CRITERIONS = {
    "token": [*LM, "--criterion", "unlikelihood_token"],
    "sequence": [*LM, *SEQ],
    "fertility": [*STUDENT, "--nat-glancing", 0.5],
    "fine-tuning": [*STUDENT, "--criterion", "nat_finetune", "--nat-no-rl"],
}


def sample(flags):
    rows = random_rows([9, 7], end=[EOS])
    given = batch(rows, rows if "translation_distill" in flags else None)
    return given | {"fertilities": padded([[1] * len(row) for row in rows], left=True, value=0)}


@pytest.mark.parametrize("name", CRITERIONS)
def test_autocast_gives_every_gradient_and_nearly_the_same_loss(name):
    """On a CPU, --amp does nothing. This is the autocast that it would bring on a GPU."""
    flags = CRITERIONS[name]
    losses = []
    gradients = []
    model, criterion = build(*flags, teacher=build(*TEACHER)[0].eval().requires_grad_(False))
    for enabled in (False, True):
        torch.manual_seed(0)
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = criterion(model, sample(flags))[0]
        loss.backward()
        losses.append(loss.item())
        gradients.append({n for n, p in model.named_parameters() if p.grad is not None})
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)
    assert gradients[0] == gradients[1]


@pytest.mark.skipif(not suits_onednn(torch.ones(1)), reason="packing needs an x86 CPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_instructions", sorted({False, has_bfloat16()}))
def test_a_packed_layer_takes_every_precision_on_every_cpu(dtype, has_instructions):
    torch.manual_seed(0)
    x = torch.randn(3, 8)
    weight = torch.randn(5, 8)
    bias = torch.randn(5)
    with mock.patch("fairseq_ext.ops.products.has_bfloat16", return_value=has_instructions):
        found = packed_linear(weight, bias, dtype)(x)
    plain = F.linear(*(t.to(dtype) for t in (x, weight, bias)))
    rounding = torch.finfo(dtype).eps
    torch.testing.assert_close(found, plain, atol=16 * rounding, rtol=0)


def test_fast_cpu_replaces_nothing_of_torch_and_no_class():
    model = build(*LM, "--dropout", 0.1)[0]
    functions = dict(vars(F))
    classes = [(module, type(module)) for module in model.modules()]
    with fast_cpu(model, True):
        assert vars(F) == functions
    assert all(type(module) is kind for module, kind in classes)


@pytest.mark.skipif(not has_bfloat16(), reason="without bfloat16, --fast-cpu keeps the products")
@pytest.mark.parametrize("name", ["token", "fertility"])
def test_fast_cpu_has_attention_in_single_precision(name):
    if name == "token" and not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip("this torch cannot look into stock attention")
    model, criterion = build(*CRITERIONS[name], "--fast-cpu")
    loss = criterion(model, sample(CRITERIONS[name]))[0]
    with torch.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    events = profile.profiler.kineto_results.events()  # In torch 2.10, only these have the types.
    kinds = {
        part: {e.dtypes()[0] for e in events if e.name().endswith(part)}
        for part in ("attention_for_cpu_backward", "::mm")
    }
    assert kinds["attention_for_cpu_backward"] == {"float"} and "c10::BFloat16" in kinds["::mm"]
