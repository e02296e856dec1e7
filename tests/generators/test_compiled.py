"""The graph that goes from source tokens to output tokens, against the plain generator."""

import copy

import pytest
import torch

from fairseq_ext.generators.batching import translate_rows
from fairseq_ext.generators.compiled import CompiledGenerator
from fairseq_ext.generators.decoding import Decoding, build_generator, speed_up
from fairseq_ext.generators.one_pass import RULES
from tests.support import EOS, STUDENT, build, random_rows

SPARE, UNIFORM = ["--nat-spare-copies", 0.3, "--nat-rich-inputs"], ["--nat-uniform-copy"]


def student(flags, lean):
    """`lean` tilts the predictor: far below 0 no word gets a copy, above 0 the limit is hit."""
    model = build(*STUDENT, "--max-target-positions", 24, *flags)[0].eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.fertility_predictor.bias.data += lean * torch.arange(50.0)
    return model


def both(model, **flags):
    sources = [torch.as_tensor(row) for row in random_rows([6, 1, 4, 0, 9, 2, 20] * 4, end=[EOS])]
    plain = build_generator(Decoding(**flags), model, None)
    decoding = Decoding(nat_onnx="float32", **flags)
    compiled = speed_up(copy.deepcopy(model), decoding)
    fast = build_generator(decoding, compiled, None)
    expected = translate_rows(plain, model, sources, 1000)
    assert translate_rows(fast, compiled, sources, 1000) == expected
    return fast, expected


@pytest.mark.parametrize("lean", [-9, -0.8, 0.1])
@pytest.mark.parametrize("flags", [[], SPARE, UNIFORM, SPARE + UNIFORM])
def test_each_rule_gives_the_plain_tokens(flags, lean):
    model = student(flags, lean)
    for rule in ("argmax", "average", "running"):
        fast, rows = both(model, fertility_decoding=rule)
        assert isinstance(fast, CompiledGenerator)
        if not flags and lean != -0.8:
            assert max(map(len, rows)) == (2 if lean < 0 else 24)


def test_repeats_and_the_unknown_word_follow_their_flags():
    model = student([], -0.8)
    unknown = model.decoder.dictionary.unk()
    assert {token for row in both(model, unkpen=-99)[1] for token in row} == {unknown, EOS}
    assert max(map(len, both(model, unkpen=-99, nat_remove_repeats=True)[1])) == 2
    assert all(unknown not in row for row in both(model, unkpen=99)[1])


def test_extra_copies_add_to_the_spare_ones():
    more = student(["--nat-spare-copies", 0.75], -0.8)
    fewer = student(["--nat-spare-copies", 0.25], -0.8)
    assert both(fewer, nat_extra_copies=0.5)[1] == both(more)[1] != both(fewer)[1]


def test_a_rule_without_nodes_still_decodes(monkeypatch):
    monkeypatch.setitem(RULES, "ones", lambda p: torch.ones(p.shape[:2], dtype=torch.long))
    assert [len(row) for row in both(student([], 0), fertility_decoding="ones")[1][:3]] == [7, 2, 5]
