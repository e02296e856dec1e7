"""The prompts that a cure is measured on: some of the user's, and requests to copy."""

import itertools
import math
import random
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import evenly_spaced
from fairseq_ext.files.text import clean_line, read_lines

MOST_HELD_OUT = 100
_HELD_OUT_ONE_IN = 5
COPIES = 50

# All model-written. Training never sees this wording.
_REQUEST = "Repeat this sentence exactly, word for word:\n{}"
_PASSAGES = (
    "On Monday {0}, and on Tuesday {0}.",
    "In the morning {0}, and in the evening {0}.",
    "In one photo {0}, and in the other photo {0}.",
)
_WHO = (
    "A tall man in a green coat",
    "An old woman with a red umbrella",
    "A boy in a striped shirt",
    "A young doctor with short hair",
    "A girl with a heavy backpack",
)
_WHAT = ("is reading a newspaper", "is eating an apple", "is waiting for a bus", "is feeding a dog")
_WHERE = ("near the old bridge.", "outside a small bakery.", "at the edge of a park.")


class PromptSplit(NamedTuple):
    train: list[Conversation]
    test: list[Conversation]


class CopyingTests(NamedTuple):
    sentences: list[Conversation]
    """Requests to copy a sentence."""
    passages: list[Conversation]
    """Requests to copy a passage that says such a sentence twice."""


def hold_out(given: list[Conversation], test: list[Conversation] | None) -> PromptSplit:
    """Split prompts into those to train on and those to measure on.

    The two share no prompt, however often a log has it. Without a `test`, a fifth of the different
    prompts is held out, evenly spaced.
    """
    if test is None:
        by_prompt = {_normalized_prompt(conversation): conversation for conversation in given}
        different = list(by_prompt.values())
        count = min(math.ceil(len(different) / _HELD_OUT_ONE_IN), MOST_HELD_OUT)
        test = [different[number] for number in evenly_spaced(len(different), count)]
    held_out = {_normalized_prompt(conversation) for conversation in test}
    train = [one for one in given if _normalized_prompt(one) not in held_out]
    if not train:
        raise InputError("no prompt is left to train on beside the held-out ones; give more")
    return PromptSplit(train, test)


def _normalized_prompt(conversation: Conversation) -> str:
    return clean_line(conversation.question).casefold()


def make_copying_tests(file: Path | None, like: Conversation) -> CopyingTests:
    """Make requests to copy, from a file's sentences or else from made-up ones.

    They get the same settings of the chat template as `like`.
    """
    sentences = _read_sentences(file) if file else _make_up_sentences()
    passages = []
    for sentence, pattern in zip(sentences, itertools.cycle(_PASSAGES)):
        clause = sentence[0].lower() + sentence[1:].rstrip(". ")
        passages.append(pattern.format(clause))
    return CopyingTests(
        sentences=[_request_copy(sentence, like) for sentence in sentences],
        passages=[_request_copy(passage, like) for passage in passages],
    )


def _request_copy(text: str, like: Conversation) -> Conversation:
    conversation = like.with_texts(_REQUEST.format(text), text)
    conversation.place = "a test of copying, which --sentences can shorten"
    return conversation


def _read_sentences(file: Path) -> list[str]:
    filled_lines = (line for line in read_lines(file) if line)
    sentences = list(itertools.islice(filled_lines, COPIES))
    if not sentences:
        raise InputError(f"{file} is empty")
    return sentences


def _make_up_sentences() -> list[str]:
    sentences = [" ".join(parts) for parts in itertools.product(_WHO, _WHAT, _WHERE)]
    random.Random(0).shuffle(sentences)
    return sentences[:COPIES]
