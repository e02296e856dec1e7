import pytest
import torch

from fairseq_ext import InputError
from fairseq_ext.unlikelihood import continuation
from fairseq_ext.unlikelihood.search import TEXT, GenerationConfig, sample
from tests import twins
from tests.support import ADAPTIVE, EOS, LM, PAD, build, random_rows

PREFIXES = [*random_rows([4, 4]), [5, EOS, EOS, 6]]


def continue_text(*arguments):
    return continuation.continue_text(*arguments)[:, TEXT]


@pytest.fixture(scope="module")
def model():
    return build(*LM, "--decoder-layers", 2)[0].eval()


@pytest.mark.parametrize(
    "name", ["greedy", "beam:3", "beam:20", "greedy+block:1", "beam:2+block:2"]
)
def test_cached_search_matches_the_uncached_one(model, name):
    search = GenerationConfig.parse(name)
    found = continue_text(model.decoder, torch.tensor(PREFIXES), 7, search)
    assert found.tolist() == [
        twins.beam_search(model, prefix, 7, search.beam, search.block) for prefix in PREFIXES
    ]


@pytest.mark.parametrize(
    "flags", [ADAPTIVE, ["--decoder-learned-pos", "--layernorm-embedding", "--scale-heads"]]
)
def test_other_stock_models(flags):
    model = build(*LM, *flags)[0].eval()
    found = continue_text(model.decoder, torch.tensor(PREFIXES), 7)
    assert found.tolist() == [twins.beam_search(model, prefix, 7) for prefix in PREFIXES]


def test_padding_is_never_chosen_and_end_of_sentence_does_not_stop():
    decoder = build(*LM)[0].decoder
    decoder.output_projection = torch.nn.Linear(32, 16)
    decoder.output_projection.bias.data[[PAD, EOS]] = torch.tensor([200.0, 100.0])
    assert continue_text(decoder, torch.tensor(PREFIXES), 5).tolist() == [[EOS] * 5] * 3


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
    drawn = sample(scores, GenerationConfig.parse(name), (torch.arange(1000) + 0.5) / 1000)
    assert drawn.bincount(minlength=4).tolist() == counts


def test_a_wide_nucleus():
    uniforms = (torch.arange(900) + 0.5) / 900
    drawn = sample(torch.zeros(900, 1000), GenerationConfig.parse("nucleus:0.8995"), uniforms)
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
    decoder = build(*LM, "--decoder-learned-pos", "--tokens-per-sample", 8)[0].decoder
    assert continue_text(decoder, torch.tensor(PREFIXES), 5).shape == (3, 5)
    with pytest.raises(InputError, match="need 9 positions"):
        continue_text(decoder, torch.tensor(PREFIXES), 6)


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
    found = continue_text(model.decoder, torch.tensor(PREFIXES), 7, Watchful())
    assert found.tolist() == [twins.beam_search(model, prefix, 7) for prefix in PREFIXES]
