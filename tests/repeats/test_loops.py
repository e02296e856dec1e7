import json
import random

import pytest
import torch

from fairseq_ext import ops
from fairseq_ext.chat_logs.conversations import read_conversations
from fairseq_ext.repeats.loops import is_echo, loop_start
from fairseq_ext.repeats.offsets import DecodedText
from fairseq_ext.repeats.words import Span
from tests.chat import tiny_tokenizer
from tests.repeats.texts import DRAFT, LOOPS, RIGHT, START, WORDS, structured
from tests.support import ext_json


def marks(text, asked="", **options):
    tokens, prompt = (torch.tensor([tiny_tokenizer().encode(x)]).long() for x in (text, asked))
    return ops.loop_mask(tokens, prompt=prompt, **options)[0].float()


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_found_where_it_starts_and_the_rule_marks_it(name):
    text = START + LOOPS[name]
    assert len(START) <= loop_start(text) < len(START) + len(LOOPS[name]) / 3
    assert loop_start(text[: len(START) + len(LOOPS[name]) // 3]) is None
    for marked in (marks(text, tokenizer=tiny_tokenizer()), marks(text)):
        assert not marked[:20].any() and marked[len(marked) // 2 : -9].mean() > 0.95


@pytest.mark.parametrize("seed", range(4))
def test_right_structured_text_is_no_loop_and_is_not_marked(seed):
    for name, text in (structured(seed) | RIGHT).items():
        assert loop_start(text) is None, name
        assert not marks(text, tokenizer=tiny_tokenizer()).any(), name
        # This tokenizer spends an id on each sign of a rule, where a real one takes a few.
        assert name == "a ruled line" or not marks(text).any(), name


def test_prose_that_is_only_repetitive_is_marked_but_not_the_code_beside_it():
    prose = "".join(f"- It is a good idea to look at the {word} first.\n" for word in WORDS[:5])
    code = f"```\n{structured(0)['SQL']}\n```\n"
    marked = marks(code + prose, tokenizer=tiny_tokenizer())
    size = len(marks(code))
    assert loop_start(prose) is None
    assert not marked[:size].any() and marked[size:].mean() > 0.5


def test_a_reply_may_repeat_its_reasoning_and_quote_a_loop():
    assert loop_start(f"{DRAFT} {DRAFT}") is not None
    assert loop_start(f"<think>{DRAFT}</think>{DRAFT}") is None
    line = "Rye is grown up north."
    assert not marks(f"<think>{line}</think>{line}", tokenizer=tiny_tokenizer()).any()
    text = LOOPS["a sentence"]
    assert not marks(text, f"Copy this:\n{text}", tokenizer=tiny_tokenizer()).any()


@pytest.mark.parametrize("seed", range(30))
def test_the_definition_matches_its_plain_form(seed):
    generator = random.Random(seed)
    words = generator.choices(WORDS[: generator.randint(2, 7)], k=150)
    pairs = list(zip(["", *words], words, strict=False))
    stale = "".join("x" if pair in pairs[:i] else "." for i, pair in enumerate(pairs))
    first = stale.find("x" * 60) - 1  # The first pair's first word.
    expected = len(" ".join([*words[:first], ""])) if first >= 0 else None
    assert loop_start(" ".join(words)) == expected


def test_tokens_that_split_a_character_are_marked_together():
    tokenizer = tiny_tokenizer()
    text = "a 船 b"
    decoded = DecodedText(tokenizer.encode(text), tokenizer.decode)
    assert decoded.text == text
    assert decoded.mask([Span(2, 3)]) == [False, False, True, True, True, False, False]


def test_echoes():
    prompt = "Correct this:\nthe ferry  are late again, today"
    assert is_echo("the ferry are late again today.", prompt)
    assert is_echo("<think>Hm.</think>the ferry are late again", prompt)
    assert not is_echo("the ferry is late again today", prompt)
    assert not is_echo("ferry are late again", prompt) and not is_echo("", prompt)
    assert is_echo("船又晚点了", "请翻译 船又晚点了。")


def test_the_labelled_cases_and_real_answers(corpora):
    file = corpora / "cases/loops.jsonl"
    labels = [json.loads(line)["loops"] for line in file.read_text().splitlines()]
    found = [loop["line"] for loop in ext_json("repetition", file)["loops"]]
    assert found == [number for number, loops in enumerate(labels, 1) if loops]
    assert all(
        one.answer for one in read_conversations(corpora / "data/instructions/train.jsonl.gz")
    )
