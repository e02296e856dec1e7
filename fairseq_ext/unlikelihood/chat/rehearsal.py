"""Made-up requests whose right answers repeat themselves: quotations, and structured text.

The penalty discourages all repeating, and few prompts show the model where it is wanted. Only the
repeats of these answers are scored, since to reward all copying teaches a model to echo its prompt.
"""

import random
import re
from contextlib import suppress

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.errors import InputError
from fairseq_ext.hf.causal.template import Example, Template
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.candidates import ends_repeat
from fairseq_ext.training.criterion import Sample
from fairseq_ext.unlikelihood.chat.dataset import given_answers
from fairseq_ext.unlikelihood.chat.structured import TRAINED, random_records, structured_task

_REQUESTS = (
    "Copy the following text without any changes:\n{}",
    "Repeat after me: {}",
    "{}\n\nWrite the text above again, exactly as it is.",
    "Say this back to me verbatim:\n{}",
    "Please repeat the following exactly:\n{}",
    "Quote this word for word:\n{}",
)
_FORMS = ("{0} {0}", "{0} {1} {0}", "{0}\n{1}\n{0}", "{2}, {3}, {0}", "First: {2}. Then: {0}")
_SHORTEST, _LONGEST = 25, 120  # Characters.
_ENOUGH = 40  # With fewer sentences in the prompts, made-up ones join them.
_SPARE = [
    f"{who} {what} {when}."
    for who in ("The night baker", "Our oldest neighbour", "A visiting engineer", "Her cousin")
    for what in ("repainted the garden gate", "counted every spare ticket", "lost two library keys")
    for when in ("before sunrise", "during the winter market", "without telling anyone")
]


class Rehearsal:
    """It takes its sentences and words from a split's own prompts."""

    def __init__(self, conversations: list[Conversation], template: Template) -> None:
        texts = (one.messages[-1]["content"] for one in conversations)
        parts = (p.strip() for text in texts for p in re.split(r"(?<=[.!?])\s|(?<=。)|\n", text))
        self._sentences = sorted({part for part in parts if _SHORTEST <= len(part) <= _LONGEST})
        if len(self._sentences) < _ENOUGH:
            self._sentences += _SPARE
        words = re.findall(r"\b[^\W\d_]{3,10}\b", " ".join(self._sentences + _SPARE).lower())
        self._words = sorted({*words})
        self._conversations = conversations
        self._template = template

    def quotations(self, count: int, generator: random.Random) -> list[Example]:
        """Requests to copy a passage that says one sentence twice."""
        tasks = []
        for _ in range(count):
            two = generator.sample(self._sentences, 2)
            passage = generator.choice(_FORMS).format(*two, *(one.rstrip(".!?") for one in two))
            tasks.append((generator.choice(_REQUESTS).format(passage), passage))
        return self._encode(tasks, generator)

    def frames(self, count: int, generator: random.Random) -> list[Example]:
        kinds = generator.choices(list(TRAINED), k=count)
        tasks = [
            structured_task(kind, random_records(self._words, generator), generator)
            for kind in kinds
        ]
        return self._encode(tasks, generator)

    def _encode(self, tasks: list[tuple[str, str]], generator: random.Random) -> list[Example]:
        """Under the template settings of a real prompt. Any too long for the model are left out."""
        examples = []
        for task in tasks:
            made = generator.choice(self._conversations).made_up(*task)
            with suppress(InputError):
                examples.append(self._template.encode(made))
        return examples


def repeats_of(examples: list[Example], n: int) -> Sample:
    """A batch whose targets are the tokens that end an n-gram which their answer held before."""
    rows = given_answers(examples)
    kept = ends_repeat(rows["target"], n)
    return rows | {
        "target": rows["target"].masked_fill(~kept, NO_TOKEN),
        "ntokens": int(kept.sum()),
    }
