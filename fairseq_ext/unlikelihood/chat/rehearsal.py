"""Made-up requests whose right answers repeat themselves: quotations, and structured text.

The penalty discourages all repeating, and few prompts show the model where it is wanted. Only the
repeats of these answers are scored, and a quotation once it is under way. To reward the start of a
copy would teach a model to echo its prompt.
"""

import random
import re
from contextlib import suppress
from itertools import product

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.errors import InputError
from fairseq_ext.hf.causal.template import Example, Template
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.padding import padded
from fairseq_ext.ops.repetition import ends_repeat
from fairseq_ext.training.criterion import Sample
from fairseq_ext.unlikelihood.chat.dataset import batch_of_answers
from fairseq_ext.unlikelihood.chat.structured import (
    TRAINED,
    Exchange,
    random_records,
    structured_task,
)

_REQUESTS = (
    "Copy the following text without any changes:\n{}",
    "Repeat after me: {}",
    "{}\n\nWrite the text above again, exactly as it is.",
    "Say this back to me verbatim:\n{}",
    "Please repeat the following exactly:\n{}",
    "Quote this word for word:\n{}",
)
# A `clause` is a sentence without its final mark.
_PASSAGES = (
    "{first} {first}",
    "{first} {second} {first}",
    "{first}\n{second}\n{first}",
    "{first_clause}, {second_clause}, {first}",
    "First: {first_clause}. Then: {first}",
)
_SENTENCE_BREAK = re.compile(
    r"""
    (?<=[.!?])\s  # A space after a final mark,
    | (?<=。)     # the place after an East Asian full stop,
    | \n          # or a line break.
    """,
    re.VERBOSE,
)
_WORD = re.compile(r"\b[^\W\d_]{3,10}\b")  # Three to ten letters.
_LEAST_CHARACTERS = 25
_MOST_CHARACTERS = 120
_ENOUGH_SENTENCES = 40  # With fewer in the prompts, made-up ones join them.

_WHO = ("The night baker", "Our oldest neighbour", "A visiting engineer", "Her cousin")
_WHAT = ("repainted the garden gate", "counted every spare ticket", "lost two library keys")
_WHEN = ("before sunrise", "during the winter market", "without telling anyone")
_MADE_UP_SENTENCES = [f"{who} {what} {when}." for who, what, when in product(_WHO, _WHAT, _WHEN)]


class Rehearsal:
    """Makes up requests and their answers, from the sentences and words of a split's prompts."""

    def __init__(self, conversations: list[Conversation], template: Template) -> None:
        self._sentences = _quotable_sentences(conversations)
        if len(self._sentences) < _ENOUGH_SENTENCES:
            self._sentences += _MADE_UP_SENTENCES
        text = " ".join(self._sentences + _MADE_UP_SENTENCES).lower()
        self._words = sorted(set(_WORD.findall(text)))
        self._conversations = conversations
        self._template = template

    def quotations(self, count: int, generator: random.Random) -> list[Example]:
        """Make up requests to copy a passage that says one sentence twice."""
        exchanges = []
        for _ in range(count):
            first, second = generator.sample(self._sentences, 2)
            passage = generator.choice(_PASSAGES).format(
                first=first,
                second=second,
                first_clause=first.rstrip(".!?"),
                second_clause=second.rstrip(".!?"),
            )
            request = generator.choice(_REQUESTS).format(passage)
            exchanges.append(Exchange(request, passage))
        return self._encode(exchanges, generator)

    def structured_texts(self, count: int, generator: random.Random) -> list[Example]:
        """Make up requests to write some records as JSON, a table, markup or code."""
        exchanges = []
        for kind in generator.choices(list(TRAINED), k=count):
            records = random_records(self._words, generator)
            exchanges.append(structured_task(kind, records, generator))
        return self._encode(exchanges, generator)

    def _encode(self, exchanges: list[Exchange], generator: random.Random) -> list[Example]:
        """Encode each under a real prompt's template settings, unless too long for the model."""
        examples = []
        for exchange in exchanges:
            real = generator.choice(self._conversations)
            made_up = real.with_texts(exchange.request, exchange.answer)
            with suppress(InputError):
                examples.append(self._template.encode(made_up))
        return examples


def _quotable_sentences(conversations: list[Conversation]) -> list[str]:
    """Return the distinct sentences of middling length in the last messages, sorted."""
    sentences = set()
    for conversation in conversations:
        for part in _SENTENCE_BREAK.split(conversation.messages[-1]["content"]):
            sentence = part.strip()
            if _LEAST_CHARACTERS <= len(sentence) <= _MOST_CHARACTERS:
                sentences.add(sentence)
    return sorted(sentences)


def batch_of_repeats(examples: list[Example], n: int, quoted_n: int | None = None) -> Sample:
    """Return a batch whose only targets end an n-gram that their answer has held before.

    With `quoted_n`, a token is also a target if it ends so many tokens that the request holds.
    The end of the turn is not, or the model would learn to copy its prompt and say nothing more.
    """
    batch = batch_of_answers(examples)
    targets = batch["target"]
    is_repeat = ends_repeat(targets, n)
    if quoted_n:
        texts = [example.context + example.answer[:-1] + [NO_TOKEN] for example in examples]
        is_quoted = ends_repeat(padded(texts, NO_TOKEN), quoted_n)[:, 1:]
        is_repeat |= is_quoted & (targets != NO_TOKEN)
    batch["target"] = targets.masked_fill(~is_repeat, NO_TOKEN)
    batch["ntokens"] = int(is_repeat.sum())
    return batch
