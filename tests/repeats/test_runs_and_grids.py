"""Loops without new words, and right text with few words: in a log, and in training."""

import json
import os
import random
import time

import pytest
import torch
import transformers

from fairseq_ext import ops
from fairseq_ext.repeats.loops import find_loops, loop_start
from tests.chat import tiny_tokenizer
from tests.repeats.texts import ENDLESS, GRIDS, START, TRANSCRIPTS, WORDS, cues

ANSWER_TOKENS = 400
OPENING = START + "\n"


def marks(text, tokenizer, asked="", most=None):
    tokens = torch.tensor([tokenizer.encode(text)[:most]])
    prompt = torch.tensor([tokenizer.encode(asked)], dtype=torch.long)
    return ops.loop_mask(tokens, prompt=prompt, tokenizer=tokenizer)[0]


def assert_only_the_loop_is_marked(name, tokenizer, most=None):
    marked = marks(OPENING + ENDLESS[name], tokenizer, most=most)
    opening = len(tokenizer.encode(START.strip()))
    assert not marked[:opening].any(), name
    assert marked[opening:].float().mean() > 0.5, name


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_text_is_one_loop_and_is_marked(name):
    text = OPENING + ENDLESS[name]
    (loop,) = find_loops(text)
    assert len(START) - 1 <= loop.start < len(OPENING) + len(ENDLESS[name]) / 5
    assert loop.end > 0.95 * len(text)
    assert_only_the_loop_is_marked(name, tiny_tokenizer())


@pytest.mark.parametrize("name", GRIDS)
def test_a_right_grid_is_no_loop_and_is_not_marked(name):
    assert loop_start(GRIDS[name]) is None
    # These two repeat a line of prose, which for so small a vocabulary is 8 tokens long.
    if name not in ("a year", "a timetable"):
        assert not marks(GRIDS[name], tiny_tokenizer()).any()


@pytest.mark.parametrize("name", ["a truth table", "an identity matrix", "a plan of trials"])
def test_a_grid_that_goes_round_is_a_loop(name):
    assert loop_start(GRIDS[name] * 4) >= len(GRIDS[name]) - 1


@pytest.mark.parametrize("form", TRANSCRIPTS)
def test_a_transcript_that_goes_on_is_no_loop(form):
    lines = [f"Depth {depth}." for depth in random.Random(0).sample(range(0, 900, 2), 60)]
    assert loop_start(cues(TRANSCRIPTS[form], lines)) is None


@pytest.mark.parametrize(("sign", "most"), [(" ", 300), ("-", 300), ("═", 300), ("я", 100)])
def test_the_longest_right_run(sign, most):
    assert loop_start(f"1{sign * most}2") is None
    assert loop_start(f"1{sign * (most + 1)}2") is not None


def test_a_run_is_a_quotation_only_if_the_prompt_holds_it_whole():
    answer = "{" + " " * 350
    indented = "".join(f"{' ' * 40}{word}\n" for word in WORDS * 2)
    assert marks(answer, tiny_tokenizer(), asked=indented)[1:].all()
    assert not marks(answer, tiny_tokenizer(), asked=f"Copy this: {answer}").any()


def test_a_loop_in_prose_is_marked_though_it_does_not_go_round():
    text = " ".join(random.Random(0).choices(["ab", "cd", "ef", "gh", "ij"], k=200))
    assert loop_start(text) is not None
    assert not list(find_loops(text, cycles_only=True))
    assert marks(text, tiny_tokenizer())[-100:].all()


@pytest.mark.parametrize("unit", [" ", "/", "아", "]", " " * 299 + "x", "| 0 | 1 |\n"])
def test_time_is_linear(unit):
    def seconds(size):
        text = unit * (size // len(unit))
        start = time.process_time()
        assert loop_start(text) is not None
        return time.process_time() - start

    # The square would take 256 times as long in every try. A garbage collection can spoil one.
    assert any(seconds(320_000) < 64 * seconds(20_000) for _ in range(3))


def test_the_labelled_answers(corpora):
    lines = (corpora / "cases/more-loops.jsonl").read_text().splitlines()
    answers = [case for case in map(json.loads, lines) if "completion" in case]
    assert len(answers) >= 7
    for case in answers:
        assert (loop_start(case["completion"]) is not None) == case["loops"], case["why"]
        assert marks(case["completion"], tiny_tokenizer()).any() == case["loops"], case["why"]


@pytest.mark.skipif(not os.environ.get("FAIRSEQ_EXT_HUB"), reason="FAIRSEQ_EXT_HUB is not set")
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokens_of_a_training_answer(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for name in ENDLESS:
        assert_only_the_loop_is_marked(name, tokenizer, ANSWER_TOKENS)
    for name in GRIDS.keys() - {"a year"}:
        assert not marks(GRIDS[name], tokenizer, most=ANSWER_TOKENS).any(), name
