"""Requests to quote, made from a split's own prompts. Their right answers are known.

The penalty discourages all copying, and few prompts show the model where copying is wanted.
"""

import random
import re
from contextlib import suppress

from fairseq_ext.errors import InputError
from fairseq_ext.hf.conversations import Conversation
from fairseq_ext.hf.template import Example, Template

_REQUESTS = (
    "Copy the following text without any changes:\n{}",
    "Repeat after me: {}",
    "{}\n\nWrite the text above again, exactly as it is.",
    "Say this back to me verbatim:\n{}",
    "Please repeat the following exactly:\n{}",
    "Quote this word for word:\n{}",
)
_FORMS = ("{0}", "{0}", "{0} {1}", "{0} {0}", "{0} {1} {0}", "{0}\n{1}\n{0}", "{2}, {3}, {0}")
_SHORTEST, _LONGEST = 25, 120  # Characters.
_GIVEN = 3  # Tokens. To learn a copy's first ones is to learn to start copying, also unasked.


class Quotations:
    def __init__(self, conversations: list[Conversation], template: Template) -> None:
        texts = (one.messages[-1]["content"] for one in conversations)
        parts = (p.strip() for text in texts for p in re.split(r"(?<=[.!?])\s|(?<=。)|\n", text))
        self._sentences = sorted({part for part in parts if _SHORTEST <= len(part) <= _LONGEST})
        self._template = template
        if len(self._sentences) < 2 or not template.tokenizer.chat_template:
            raise InputError(
                "--quotations needs a model with a chat template, and prompts that hold two "
                f"sentences of {_SHORTEST} to {_LONGEST} characters; give --quotations 0"
            )

    def draw(self, count: int, generator: random.Random) -> list[Example]:
        """Each answer is the rest of a copy that its context has begun.

        More than half of the passages have a repeat. Any too long for the model are left out.
        """
        examples = []
        for _ in range(count):
            two = generator.sample(self._sentences, 2)
            passage = generator.choice(_FORMS).format(*two, *(one.rstrip(".!?") for one in two))
            request = generator.choice(_REQUESTS).format(passage)
            answer = {"role": "assistant", "content": passage}
            with suppress(InputError):
                prompt, context, copy = self._template.encode(Conversation("", request, answer))
                examples.append(Example(prompt, context + copy[:_GIVEN], copy[_GIVEN:]))
        return examples
