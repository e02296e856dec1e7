"""The check of frames: whether a model still repeats what structured text must repeat.

A *frame token* ends 8 tokens that a right answer has held before. The records are model-written.
"""

import random
from collections.abc import Sequence
from contextlib import suppress

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.errors import InputError
from fairseq_ext.hf.causal.template import Example, Template
from fairseq_ext.unlikelihood.chat.structured import HELD_OUT, TRAINED, Records, structured_task

FRAMES = 10
"""The default number of answers of each kind."""

_NAMES = ("Amira", "Bruno", "Chloe", "Daniel", "Elif", "Farid", "Greta", "Hugo", "Ines", "Jonas")
_TOWNS = ("Bergen", "Cork", "Dresden", "Ghent", "Krakow", "Lyon", "Malaga", "Porto", "Turin")
_GOODS = ("Kettle", "Lamp", "Blanket", "Toaster", "Mirror", "Ladder", "Teapot", "Bucket", "Rug")
_TABLES: dict[str, dict[str, Sequence[str | int]]] = {
    "employees": {"name": _NAMES, "age": range(21, 66), "department": ["Customer Support"]},
    "towns": {"town": _TOWNS, "population": range(90_000, 900_000), "region": ["Western Europe"]},
    "products": {"product": _GOODS, "price": range(5, 200), "stock": range(99), "unit": ["each"]},
    "orders": {"customer": _NAMES, "item": _GOODS, "city": _TOWNS, "status": ["not yet shipped"]},
    "students": {"student": _NAMES, "score": range(40, 100), "course": ["Modern World History"]},
}


def frame_examples(template: Template, like: Conversation, count: int) -> dict[str, list[Example]]:
    """By column. Any that is too long for the model is empty, to keep its place in the test."""
    found: dict[str, list[Example]] = {}
    for column, kinds in (("frames", TRAINED), ("unseen-frames", HELD_OUT)):
        found[column] = []
        for kind, number in ((kind, number) for kind in kinds for number in range(count)):
            generator = random.Random(f"{kind} {number}")
            example = Example([], [], [])
            task = structured_task(kind, _records(number, generator), generator)
            with suppress(InputError):
                example = template.encode(like.made_up(*task))
            found[column].append(example)
    return found


def _records(number: int, generator: random.Random) -> Records:
    name = list(_TABLES)[number % len(_TABLES)]
    count = generator.randint(4, 6)
    columns = [
        generator.sample(values, count) if len(values) > 1 else [values[0]] * count
        for values in _TABLES[name].values()
    ]
    rows = zip(*columns, strict=True)
    return Records(name, [dict(zip(_TABLES[name], row, strict=True)) for row in rows])
