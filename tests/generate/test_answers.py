from unittest import mock

import pytest
import torch
import transformers

from fairseq_ext.generate.generation import generate_all
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GenerationConfig
from fairseq_ext.models import hugging_face
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.models.protocol import Prompt
from tests.chat import SHAPES, generate, tiny_network
from tests.support import random_rows

PROMPTS = random_rows([9, 2, 14, 5, 1, 7])
ENDS = tuple(range(0, 324, 11))  # So many that answers end at all lengths.


def echo():
    """A model that says its last token again and again."""
    network = tiny_network(initializer_range=1e-4)
    table = network.get_input_embeddings().weight.data
    table /= table.norm(dim=1, keepdim=True)
    return network


def answers(network, search="greedy", stops=None, max_tokens=9999, prompts=PROMPTS):
    stops = stops or Stops(12, ENDS)
    draws = torch.rand(len(prompts), stops.length, generator=torch.Generator().manual_seed(0))
    rule = GenerationConfig.parse(search)
    decoder = HuggingFaceModel(network)
    found = generate_all(decoder, [*map(Prompt, prompts)], rule, stops, max_tokens, draws)
    return [one.tokens.tolist() for one in found]


@pytest.mark.parametrize("kind", SHAPES)
def test_batched_answers_equal_those_of_transformers(kind, caplog):
    network = tiny_network(kind)
    theirs = [generate(network, prompt, 12, eos_token_id=list(ENDS)) for prompt in PROMPTS]
    assert answers(network) == theirs
    assert ("without a cache" in caplog.text) == (kind == "openai-gpt")


@pytest.mark.parametrize("cause", ["cache", "rounding", "special tokens"])
def test_only_a_wrong_cache_is_given_up(cause, caplog):
    def spoil(_, inputs, output):
        (tokens,) = inputs
        applies = {
            "cache": True,
            "rounding": torch.is_autocast_enabled("cpu"),
            "special tokens": tokens.min() < 16,
        }
        return -output if tokens.size(1) == 1 and applies[cause] else output

    network = tiny_network("llama")
    network.get_input_embeddings().register_forward_hook(spoil)
    with torch.autocast("cpu", torch.bfloat16):
        answers(network)
    assert ("without a cache, which is slow (off by" in caplog.text) == (cause == "cache")


@pytest.mark.parametrize(
    ("search", "settings"),
    [
        ("greedy+repetition_penalty:1.7", {"repetition_penalty": 1.7}),
        ("greedy+block:2", {"no_repeat_ngram_size": 2}),
    ],
)
def test_the_rivals_equal_those_of_transformers(search, settings):
    network = tiny_network()
    stops = Stops(30, (0, 2))
    theirs = [generate(network, prompt, 30, **settings) for prompt in PROMPTS]
    assert answers(network, search, stops) == theirs != answers(network, "greedy", stops)


def test_blocking_its_own_ngrams_lets_an_answer_quote():
    network = echo()
    stops = Stops(9, (0, 2))
    for prompt, answer in zip(PROMPTS, answers(network, "greedy+block-own:1", stops), strict=True):
        assert answer[0] == prompt[-1] and len({*answer}) == len(answer)


@torch.no_grad()
def plain_beam(network, prompt, length, width):
    beam = [(0.0, [])]
    for _ in range(length):
        grown = []
        for total, text in beam:
            if text and text[-1] in ENDS:
                grown.append((total, text))
                continue
            scores = network(torch.tensor([prompt + text])).logits[0, -1].log_softmax(dim=0)
            grown += [
                (total + score, [*text, token]) for token, score in enumerate(scores.tolist())
            ]
        beam = sorted(grown, reverse=True)[:width]
    return max(beam, key=lambda one: one[0] / len(one[1]))[1]


def test_beam_search_matches_a_loop():
    network = tiny_network()
    found = answers(network, "beam:3", Stops(8, ENDS))
    assert found == [plain_beam(network, prompt, 8, 3) for prompt in PROMPTS]
    assert len({*map(len, found)}) > 1


@pytest.mark.parametrize("search", ["nucleus:0.9", "top-k:5+block:2", "beam:2+block-own:2"])
def test_batches_change_no_answer(search):
    network = tiny_network()
    assert answers(network, search) == answers(network, search, max_tokens=1)


def test_ended_rows_are_dropped_and_each_step_is_one_token():
    network = tiny_network("qwen2")
    shapes = []
    stock = hugging_face.CachedStep.__call__

    def spy(self, tokens):
        with self._network.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: shapes.append(tuple(inputs[0].shape))
        ):
            return stock(self, tokens)

    with mock.patch.object(hugging_face.CachedStep, "__call__", spy):
        lengths = list(map(len, answers(network)))
    steps = [(sum(size > time for size in lengths), 1) for time in range(1, max(lengths))]
    assert shapes[3:] == [(6, 14), *steps] and len({*steps}) > 2  # The first three are its check.


@pytest.mark.parametrize("search", ["greedy", "beam:3"])
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_decoding_without_padding_matches_the_padded_form(kind, search, monkeypatch, caplog):
    """The limits are so low that there are several groups, passes over prompts, and growths."""
    network = tiny_network(kind)
    if not HuggingFaceModel(network).decodes_unpadded:
        pytest.skip("this CPU decodes with padding")
    for name, value in {"_PROMPT_TOKENS": 12, "_GROUP_PADDING": 4, "_ROOM_STEP": 4}.items():
        monkeypatch.setattr(f"fairseq_ext.models._unpadded_step.{name}", value)
    read = []
    embeddings = network.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape)):
        found = answers(network, search)
    assert [shape for shape in read if shape[1] > 1][-4:] == [(1, 14), (1, 9), (1, 12), (1, 3)]
    monkeypatch.setattr(HuggingFaceModel, "decodes_unpadded", False)
    assert found == answers(network, search) and "without a cache" not in caplog.text
    assert network.config._attn_implementation == "sdpa"


def test_a_model_with_a_sliding_window_keeps_the_cache_of_transformers():
    config = transformers.MistralConfig(**SHAPES["llama"], sliding_window=5)
    assert not HuggingFaceModel(transformers.MistralForCausalLM(config)).decodes_unpadded


def test_a_cache_that_gives_other_logits_is_not_used(caplog):
    network = tiny_network()
    expected = answers(network)
    with mock.patch.object(
        hugging_face, "packed_stand_in", lambda name, _: torch.nn.Tanh() if name == "mlp" else None
    ):
        assert answers(network) == expected
    assert "off by" in caplog.text


def test_each_row_stops_at_the_models_last_position_or_when_given_up():
    network = tiny_network("gpt2", n_positions=16)
    never = (999,)
    assert [len(a) for a in answers(network, stops=Stops(9, never))] == [7, 9, 2, 9, 9, 9]
    stops = Stops(20, never, lambda own: (own == own[:, :1]).sum(dim=1) >= 4)
    assert answers(echo(), stops=stops) == [p[-1:] * 4 for p in PROMPTS]
