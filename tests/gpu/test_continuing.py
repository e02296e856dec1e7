"""The captured step continues text as the CPU does."""

import copy
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fairseq_ext import InputError
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.generate.generation import generate
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GREEDY, GenerationConfig
from fairseq_ext.gpu.guard import fast_paths
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.transformer.direct import DirectDecoder
from fairseq_ext.unlikelihood.rules import Detours
from tests.gpu.card import counting, on_gpu, watching_captures
from tests.support import ADAPTIVE, EOS, LM, PAD, build, ext_json, padded, random_rows

PREFIXES = torch.tensor(random_rows([4] * 5))
UNIFORMS = torch.rand(5, 9, generator=torch.Generator().manual_seed(0))
SEARCHES = "greedy", "beam:3", "beam:20", "beam:2+block:2", "top-k:3", "nucleus:0.9+block:1"
RULES = [
    *map(GenerationConfig.parse, SEARCHES),
    *(Detours(2, 0.5, seen, (5,), (6,)) for seen in (False, True)),
]


def continued(model, rule=GREEDY, prefixes=PREFIXES):
    device = next(model.parameters()).device
    uniforms = UNIFORMS[: len(prefixes)].to(device)
    generated = generate(FairseqModel(model), prefixes.to(device), rule, Stops(9), uniforms)
    return [part.tolist() for part in generated.parts()]


def translated(model, sources, starts, length):
    return generate(
        FairseqModel(model), starts, GREEDY, Stops(length, (EOS,)), None, sources
    ).tokens


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_every_rule_for_new_prefixes_and_other_shapes(rule):
    model = build(*LM, "--decoder-layers", 2)[0]
    batches = PREFIXES, PREFIXES.flip(0), PREFIXES[:2, :1]
    expected = [continued(model, rule, prefixes) for prefixes in batches]
    with on_gpu():
        assert [continued(model.cuda(), rule, prefixes) for prefixes in batches] == expected
        with fast_paths(False):
            assert continued(model, rule) == expected[0]


@pytest.mark.parametrize(
    "flags",
    [
        [
            *ADAPTIVE,
            "--adaptive-input",
            "--adaptive-input-cutoff",
            "8,12",
            "--adaptive-input-factor",
            2,
        ],
        [
            "--decoder-learned-pos",
            "--tokens-per-sample",
            12,
            "--layernorm-embedding",
            "--scale-heads",
        ],
        ["--decoder-input-dim", 16, "--decoder-output-dim", 24, "--no-token-positional-embeddings"],
        ["--checkpoint-activations", "--dropout", 0.5, "--decoder-layerdrop", 0.5],
    ],
)
def test_other_stock_models(flags):
    model = build(*LM, *flags)[0]
    expected = continued(model)
    with on_gpu():
        assert continued(model.cuda()) == expected
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("in_place", [True, False])
def test_the_step_sees_new_weights(in_place):
    model, other = (build(*LM, seed=seed)[0] for seed in (0, 1))
    expected = continued(other)
    with on_gpu():
        assert continued(model.cuda()) != expected
        for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
            if in_place:
                ours.data.copy_(theirs.data)
            else:
                ours.data = theirs.data.cuda()
        assert continued(model) == expected


def test_an_overflow_in_the_graph_is_an_error():
    model = build(*LM)[0]
    with on_gpu():
        continued(model.cuda())
        model.decoder.output_projection.weight.data[5] = torch.inf
        with pytest.raises(InputError, match="overflows"):
            continued(model)


def test_a_step_captured_in_inference_mode_serves_outside_it():
    model = build(*LM)[0]
    expected = continued(model)
    with on_gpu():
        model.cuda()
        with torch.inference_mode():
            assert continued(model) == expected
        assert continued(model) == expected


def test_translations_stop_at_their_end_and_seldom_wait(prepared, teacher):
    folder = PreparedFolder(prepared)
    model = load_teacher(teacher, folder)
    rows = folder.sources("test")
    sources = padded([rows[i].tolist() for i in range(10)], left=True)
    starts = torch.full((10, 1), EOS)
    # Which sources this tiny teacher loops on depends on the processor that trained it.
    ends = (translated(model, sources, starts, 23) == EOS).any(dim=1)
    sources = sources[ends][:5]
    starts = starts[:5]
    expected = translated(model, sources, starts, 100)
    assert expected.size(1) < 24 and (expected == PAD).any()
    with on_gpu():
        given = model.cuda(), sources.cuda(), starts.cuda(), 100
        assert translated(*given).tolist() == expected.tolist()
        with counting() as seen:
            translated(*given)
    assert len(seen.waits) < 8 and seen.launches < 250


@pytest.mark.parametrize("fault", [lambda x: 1.5 * x, lambda x: x + 0 * float(x.sum())])
def test_a_wrong_step_or_a_failed_capture_falls_back(fallbacks, fault):
    model = build(*LM)[0]
    stock = DirectDecoder.__call__
    expected = continued(model)
    second = copy.deepcopy(model)
    with on_gpu():
        with mock.patch.object(DirectDecoder, "__call__", lambda *args: fault(stock(*args))):
            assert continued(model.cuda()) == continued(model) == expected
        assert "continuing text failed" in fallbacks.pop()
        # The process can still draw random numbers, free memory and capture.
        torch.cuda.empty_cache()
        assert torch.rand(4, device="cuda").max() < 1 and continued(second.cuda()) == expected


@pytest.mark.parametrize("flags", [[], ["--plain-gpu"]])
def test_evaluate_lm(tales, language_model, flags):
    command = ["evaluate-lm", tales, "--path", language_model, "--judge", language_model]
    command += ["--prefix-length", 5, "--continuation-length", 8, "--prefixes", 5, "--blocks", 3]
    for search in ("greedy", "beam:3", "nucleus:0.9"):
        command += ["--search", search]
    expected = ext_json(*command, "--cpu")
    with on_gpu(), watching_captures() as capture:
        found = ext_json(*command, *flags)
    assert capture.call_count == (0 if flags else 3)
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert ours == (pytest.approx(theirs, rel=1e-3) if isinstance(theirs, float) else theirs)
