import gc
import weakref
from unittest import mock

import pytest
import torch

from fairseq_ext import InputError
from fairseq_ext.generate.generation import generate, generate_all
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GREEDY, GenerationConfig, sample_tokens
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.protocol import Prompt
from tests import twins
from tests.support import ADAPTIVE, EOS, LM, PAD, build, random_rows

LSTM = ["--decoder-hidden-size", 16, "--decoder-out-embed-dim", 16]
LSTM += ["--adaptive-softmax-cutoff", "8,12"]
PREFIXES = [*random_rows([4, 4]), [5, EOS, EOS, 6]]


def continue_text(model, prefixes, length, rule=GREEDY):
    return generate(FairseqModel(model), prefixes, rule, Stops(length)).tokens


@pytest.fixture(scope="module")
def model():
    return build(*LM, "--decoder-layers", 2)[0].eval()


@pytest.mark.parametrize(
    "name", ["greedy", "beam:3", "beam:20", "greedy+block:1", "beam:2+block:2"]
)
def test_cached_search_matches_the_uncached_one(model, name):
    search = GenerationConfig.parse(name)
    found = continue_text(model, torch.tensor(PREFIXES), 7, search)
    assert found.tolist() == [
        twins.beam_search(model, prefix, 7, search.beam, search.block) for prefix in PREFIXES
    ]


@pytest.mark.parametrize(
    "flags", [ADAPTIVE, ["--decoder-learned-pos", "--layernorm-embedding", "--scale-heads"]]
)
def test_other_stock_models(flags, caplog):
    model = build(*LM, *flags)[0].eval()
    found = continue_text(model, torch.tensor(PREFIXES), 7)
    assert found.tolist() == [twins.beam_search(model, prefix, 7) for prefix in PREFIXES]
    assert "without a cache" not in caplog.text


def test_a_model_that_is_no_transformer_decodes_without_a_cache(caplog):
    model = build(*LM[:2], "--arch", "lstm_lm", "--decoder-embed-dim", 16, *LSTM)[0].eval()
    found = continue_text(model, torch.tensor(PREFIXES), 7, GenerationConfig(beam=2))
    assert found.tolist() == [twins.beam_search(model, prefix, 7, 2) for prefix in PREFIXES]
    assert "without a cache" in caplog.text


def test_a_text_goes_past_the_sinusoidal_positions_of_training(caplog):
    model = build(*LM, "--tokens-per-sample", 4)[0].eval()
    found = continue_text(model, torch.tensor(PREFIXES), 12)
    assert found.tolist() == [twins.beam_search(model, prefix, 12) for prefix in PREFIXES]
    assert not caplog.text


def test_an_overflow_is_an_error_unless_the_trainer_is_to_see_it():
    model = build(*LM)[0]
    model.decoder.output_projection.weight.data[5] = torch.inf
    given = FairseqModel(model), torch.tensor(PREFIXES), GREEDY
    assert generate(*given, Stops(3, at_overflow=False)).tokens.shape == (3, 3)
    with pytest.raises(InputError, match="overflows"):
        generate(*given, Stops(3))


def test_the_packed_weights_are_freed_without_the_garbage_collector(model):
    steps = FairseqModel(model).cached_steps()
    with torch.no_grad():
        step = steps(5, None)
        step(torch.tensor(PREFIXES))
    kernels = weakref.ref(steps.args[1])
    gc.disable()
    try:
        del steps, step
        assert kernels() is None
    finally:
        gc.enable()


def test_all_batches_share_one_packing_of_the_weights(model):
    wrapped = FairseqModel(model)
    prompts = [Prompt(prefix) for prefix in PREFIXES]
    generate_all(wrapped, prompts, GREEDY, Stops(2))  # The first use checks the cache.
    with mock.patch.object(wrapped, "cached_steps", wraps=wrapped.cached_steps) as packings:
        generate_all(wrapped, prompts, GREEDY, Stops(2), max_tokens=1)
    assert packings.call_count == 1


def test_padding_is_never_chosen_and_end_of_sentence_does_not_stop():
    model = build(*LM)[0]
    decoder = model.decoder
    decoder.output_projection = torch.nn.Linear(32, 16)
    decoder.output_projection.bias.data[[PAD, EOS]] = torch.tensor([200.0, 100.0])
    assert continue_text(model, torch.tensor(PREFIXES), 5).tolist() == [[EOS] * 5] * 3


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("top-k:2", [0, 625, 0, 375]),
        ("nucleus:0.4", [0, 1000, 0, 0]),
        ("nucleus:0.9", [158, 526, 0, 316]),
        ("nucleus:1", [150, 500, 50, 300]),
    ],
)
def test_sampling_follows_the_truncated_distribution(name, counts):
    scores = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(1000, -1)
    drawn = sample_tokens(scores, GenerationConfig.parse(name), (torch.arange(1000) + 0.5) / 1000)
    assert drawn.bincount(minlength=4).tolist() == counts


def test_a_wide_nucleus():
    uniforms = (torch.arange(900) + 0.5) / 900
    drawn = sample_tokens(
        torch.zeros(900, 1000), GenerationConfig.parse("nucleus:0.8995"), uniforms
    )
    assert len(drawn.unique()) == 900


@pytest.mark.parametrize(
    "name",
    [
        "beam",
        "beam:0",
        "nucleus:1.5",
        "nucleus:0",
        "block:4",
        "greedy+repetition_penalty:0.0",
        "greedy+block:2+block:3",
        "beam:2+greedy",
    ],
)
def test_a_bad_search_is_refused(name):
    with pytest.raises(InputError, match="not a search"):
        GenerationConfig.parse(name)


def test_a_text_past_the_learned_positions_is_refused():
    model = build(*LM, "--decoder-learned-pos", "--tokens-per-sample", 8)[0]
    assert continue_text(model, torch.tensor(PREFIXES), 5).shape == (3, 5)
    with pytest.raises(InputError, match="need 9 positions"):
        continue_text(model, torch.tensor(PREFIXES), 6)


@pytest.mark.parametrize("flags", [[], ["--checkpoint-activations"]])
def test_stepping_leaves_the_model_as_it_is(flags):
    model = build(*LM, *flags)[0].eval()

    def state():
        return [(module, type(module), vars(module).get("forward")) for module in model.modules()]

    class Watchful(GenerationConfig):
        def choose(self, *arguments):
            assert state() == before
            return super().choose(*arguments)

    before = state()
    found = continue_text(model, torch.tensor(PREFIXES), 7, Watchful())
    assert found.tolist() == [twins.beam_search(model, prefix, 7) for prefix in PREFIXES]
