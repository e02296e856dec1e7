"""DRY and the presence penalty, against plain forms of what llama.cpp and vLLM compute."""

import random

import pytest
import torch

from fairseq_ext import InputError
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GenerationConfig, Progress
from tests.chat import tiny_network
from tests.generate.test_answers import PROMPTS, answers

WORDS = 6
PADDING = WORDS


def plain_dry(text, multiplier, window, breakers=()):
    """Return what each token loses after this text."""
    text = text[-window:]
    losses = {}
    for place in range(1, len(text)):
        length = 0
        while length < place and text[-1 - length] == text[place - 1 - length]:
            if text[-1 - length] in breakers:
                break
            length += 1
        token = text[place]
        if length >= 2 and token not in breakers:
            losses[token] = max(losses.get(token, 0), multiplier * 1.75 ** (length - 2))
    return losses


def losses(search, prompts, continuation):
    """Return what a search takes from [rows, WORDS] scores, after prompts of unlike length."""
    longest = max(map(len, prompts))
    text = [[PADDING] * (longest - len(prompt)) + prompt + continuation for prompt in prompts]
    own = torch.tensor([continuation] * len(prompts), dtype=torch.long)
    scores = torch.zeros(len(prompts), WORDS + 1)
    progress = Progress(torch.tensor(text), own, torch.zeros(len(text)), torch.zeros(len(text), 1))
    search.choose(scores, progress, PADDING)
    return -scores[:, :WORDS]


@pytest.mark.parametrize("seed", range(20))
def test_dry_matches_a_loop(seed):
    generator = random.Random(seed)
    window = generator.choice([2, 3, 9, 64])
    breakers = generator.choice([(), (2,)])
    prompts = [generator.choices(range(3), [5, 3, 1], k=length) for length in (1, 5, 20, 70)]
    continuation = generator.choices(range(2), k=seed % 4)
    search = GenerationConfig(dry=0.8, dry_window=window, dry_breakers=breakers)
    expected = torch.zeros(len(prompts), WORDS)
    for row, prompt in enumerate(prompts):
        for token, loss in plain_dry(prompt + continuation, 0.8, window, breakers).items():
            expected[row, token] = loss
    torch.testing.assert_close(losses(search, prompts, continuation), expected)


def test_dry_by_hand():
    search = GenerationConfig.parse("greedy+dry:0.8")
    # The end, 1 2 3, came before a 4. Its part 2 3 came before a 5, and its 3 alone before a 0.
    text = [1, 2, 3, 4, 2, 3, 5, 3, 0, 1, 2, 3]
    assert losses(search, [text], [])[0].tolist() == pytest.approx([0, 0, 0, 0, 1.4, 0.8])
    for distance, loss in ((58, 0.8), (60, 0)):  # The window has 64 tokens.
        text = [1, 2, 3, *[0] * distance, 1, 2]
        assert losses(search, [text], [])[0, 3] == pytest.approx(loss)
    assert losses(search, [[0] * 500], []).isfinite().all()


def test_a_breaker_is_any_token_that_holds_one_of_four_signs():
    texts = ["a", ".\n\n", '":', "**", "'", ";"]
    search = GenerationConfig.parse("greedy+dry:0.8")
    assert search.for_vocabulary(WORDS, lambda one: texts[one[0]]).dry_breakers == (1, 2, 3)


def test_presence_counts_each_token_of_the_answer_once_and_not_the_prompt():
    search = GenerationConfig.parse("greedy+presence_penalty:1.5")
    assert losses(search, [[0, 1]], [1, 2, 2, 2])[0].tolist() == [0, 1.5, 1.5, 0, 0, 0]
    assert not losses(search, [[0, 1]], []).any()


@pytest.mark.parametrize(
    ("search", "lose"),
    [
        ("greedy+dry:3+dry_window:20", lambda prompt, answer: plain_dry(prompt + answer, 3, 20)),
        ("greedy+presence_penalty:1.5", lambda _, answer: dict.fromkeys(answer, 1.5)),
    ],
)
@torch.no_grad()
def test_batched_answers_match_a_loop(search, lose):
    network = tiny_network(initializer_range=0.1)
    expected = []
    for prompt in PROMPTS:
        answer = []
        for _ in range(16):
            logits = network(torch.tensor([prompt + answer])).logits[0, -1]
            for token, loss in lose(prompt, answer).items():
                logits[token] -= loss
            answer.append(int(logits.argmax()))
        expected.append(answer)
    stops = Stops(16, (999,))
    assert answers(network, search, stops) == expected != answers(network, "greedy", stops)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("greedy+dry_window:9", "dry_window needs dry"),
        ("greedy+dry:0", "dry needs a number above 0"),
        ("dry:0.8", "'dry' is unknown in that place"),
        ("greedy+dry:1+dry:2", "it has dry twice"),
    ],
)
def test_a_wrong_search_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=f"is not a search, since {cause};"):
        GenerationConfig.parse(text)
