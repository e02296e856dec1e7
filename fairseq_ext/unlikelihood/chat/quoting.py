"""Requests to quote, made from a split's own prompts.

The penalty discourages copying, and the KL term can protect only what the model does in training.
Few prompts ask for an exact quotation, so some that do are added. They have no given answers.
"""

import random
import re

from fairseq_ext.hf.conversations import Conversation

_REQUESTS = (
    "Copy the following text without any changes:\n{}",
    "Repeat after me: {}",
    "{}\n\nWrite the text above again, exactly as it is.",
    "Say this back to me verbatim:\n{}",
    "Please repeat the following exactly:\n{}",
    "Quote this word for word:\n{}",
)
_FORMS = ("{0}", "{0}", "{0}", "{0} {1}", "{0} {1} {0}", "{0}\n{1}\n{0}")
_SHORTEST, _LONGEST = 25, 140  # Characters.


def quoting_prompts(conversations: list[Conversation], share: float) -> list[Conversation]:
    """`share` as many as there are conversations, if those hold two sentences to quote."""
    texts = (message["content"] for one in conversations for message in one.messages[-1:])
    parts = (part.strip() for text in texts for part in re.split(r"(?<=[.!?])\s|(?<=。)|\n", text))
    sentences = sorted({part for part in parts if _SHORTEST <= len(part) <= _LONGEST})
    # The model would obey a request rather than quote it, so statements are preferred.
    openings = tuple(one.messages[-1]["content"].strip()[:_SHORTEST] for one in conversations)
    statements = [part for part in sentences if not part.startswith(openings)]
    sentences = statements if len(statements) >= share * len(conversations) / 2 else sentences
    generator, found = random.Random(0), []
    for _ in range(round(share * len(conversations)) if len(sentences) > 1 else 0):
        passage = generator.choice(_FORMS).format(*generator.sample(sentences, 2))
        found.append(Conversation("a quoting prompt", generator.choice(_REQUESTS).format(passage)))
    return found
