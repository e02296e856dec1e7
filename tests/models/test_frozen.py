"""The student as it is rebuilt for CPU inference, against the model that was trained."""

import copy

import pytest
import torch

from fairseq_ext.models.fast_cpu import has_bfloat16
from fairseq_ext.models.frozen import freeze
from fairseq_ext.models.onnx.student import compile_student
from tests.support import EOS, STUDENT, build, padded, random_rows


@torch.no_grad()
def outputs(model, sources, fertilities, rows):
    encoded, logits = model.encode(sources)
    features, real = model.decoder(encoded, fertilities, rows)
    return logits[encoded.real], model.decoder.log_probs(features[real])


@pytest.mark.parametrize("lengths", [[5], [0], [3, 3], [6, 1, 4, 9, 0, 2]])
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--nat-rich-inputs", "--nat-no-self-mask", "--activation-fn", "gelu"],
        ["--nat-uniform-copy", "--nat-no-positional-attention", "--no-token-positional-embeddings"],
        ["--encoder-learned-pos", "--layernorm-embedding", "--no-scale-embedding"],
        ["--quant-noise-pq", 0.1],
        ["--arch", "nat_fertility_iwslt", "--encoder-embed-dim", 16, "--decoder-layers", 2],
    ],
)
def test_rebuilt_layers_match_the_plain_ones(flags, lengths):
    plain = build(*STUDENT, *flags)[0].eval()
    for parameter in plain.parameters():  # Biases and norms start at values that hide mistakes.
        parameter.data += 0.1 * torch.randn_like(parameter)
    sources = padded(random_rows(lengths, end=[EOS]))
    rows = torch.arange(len(sources)).repeat(2)
    frozen = freeze(copy.deepcopy(plain))
    compiled = compile_student(copy.deepcopy(plain), int8=False)
    for chosen in (None, rows):
        given = sources if chosen is None else sources[rows]
        fertilities = torch.where(given == EOS, 1, torch.randint_like(given, 3) * (given > EOS))
        expected = outputs(plain, sources, fertilities, chosen)
        for fast in (frozen, compiled):
            torch.testing.assert_close(
                outputs(fast, sources, fertilities, chosen), expected, atol=1e-4, rtol=1e-4
            )
    int8 = outputs(compile_student(copy.deepcopy(plain), int8=True), sources, fertilities, rows)
    torch.testing.assert_close(int8, expected, atol=0.3, rtol=0)
    assert not torch.allclose(int8[1], expected[1], atol=1e-4)
    narrow = outputs(freeze(copy.deepcopy(plain), bfloat16=True), sources, fertilities, rows)
    torch.testing.assert_close(narrow, expected, atol=0.15, rtol=0)
    assert not has_bfloat16() or not torch.allclose(narrow[1], expected[1], atol=1e-4)
