"""The prompts that a cure is measured on: some of the user's, and requests to copy."""

import itertools
import random
from pathlib import Path

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import spread
from fairseq_ext.files.text import clean_line, read_lines

MOST_HELD_OUT = 100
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


def hold_out(
    given: list[Conversation], test: list[Conversation] | None
) -> tuple[list[Conversation], list[Conversation]]:
    """Those to train on and those to measure on, which share no prompt, however often a log has it.

    Without a `test`, a fifth of the different prompts is held out, evenly spaced.
    """
    if test is None:
        different = list({_key(one): one for one in given}.values())
        count = min(-(-len(different) // 5), MOST_HELD_OUT)
        test = [different[i] for i in spread(len(different), count)]
    held_out = set(map(_key, test))
    if not (train := [one for one in given if _key(one) not in held_out]):
        raise InputError("no prompt is left to train on beside the held-out ones; give more")
    return train, test


def _key(conversation: Conversation) -> str:
    return clean_line(conversation.question).casefold()


def copying_tests(file: Path | None, like: Conversation) -> dict[str, list[Conversation]]:
    """Requests to copy a sentence, and a passage that says it twice. `file` has one a line."""
    if file:
        sentences = list(itertools.islice(filter(None, read_lines(file)), COPIES))
        if not sentences:
            raise InputError(f"{file} is empty")
    else:
        sentences = [" ".join(parts) for parts in itertools.product(_WHO, _WHAT, _WHERE)]
        random.Random(0).shuffle(sentences)
        del sentences[COPIES:]
    clauses = (one[0].lower() + one[1:].rstrip(". ") for one in sentences)
    passages = list(map(str.format, itertools.cycle(_PASSAGES), clauses))
    return {
        name: [like.made_up(_REQUEST.format(text), text) for text in texts]
        for name, texts in (("sentences", sentences), ("passages", passages))
    }
