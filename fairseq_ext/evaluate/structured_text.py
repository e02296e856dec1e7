"""The check of structured text: whether a model still repeats what such text must repeat.

A *required repeat* is a token that ends 8 tokens which a right answer has held before. The columns
`frames` and `unseen-frames` give the share of those that a model gets wrong. The records are
model-written.
"""

import random
from collections.abc import Callable, Iterable, Sequence

import torch

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Figures, bootstrap_mean
from fairseq_ext.generate.scoring import Scores
from fairseq_ext.hf.causal.template import Example, Template
from fairseq_ext.ops.loops import RULE_NGRAM
from fairseq_ext.ops.repetition import ends_repeat
from fairseq_ext.unlikelihood.chat.structured import HELD_OUT, TRAINED, Records, structured_task

EXAMPLES_PER_KIND = 10
"""The default number of answers of each kind."""

_KINDS_BY_COLUMN = {"frames": TRAINED, "unseen-frames": HELD_OUT}
_FEWEST_ROWS = 4
_MOST_ROWS = 6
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


def structured_text_figures(
    template: Template,
    like: Conversation,
    count: int,
    score_examples: Callable[[list[Example], str], list[Scores]],
) -> Figures:
    """Find the share of required repeats that are not a model's first choice, in each column.

    Args:
        like: a conversation whose settings of the template the examples take.
        count: the examples of each kind.
        score_examples: scores their answers with the model, under a progress bar's label.
    """
    figures = {}
    for column, kinds in _KINDS_BY_COLUMN.items():
        examples = structured_examples(template, like, kinds, count)
        wrong = []
        required = []
        for example, scores in zip(examples, score_examples(examples, column), strict=True):
            mistakes = _find_mistakes(example, scores)
            wrong.append(sum(mistakes))
            required.append(len(mistakes))
        if any(required):
            figures[column] = bootstrap_mean(wrong, required)
    return figures


def _find_mistakes(example: Example, scores: Scores) -> list[bool]:
    """Tell for each required repeat of an answer whether the model prefers another token."""
    if not example.answer:
        return []
    answer = torch.tensor(example.answer)
    is_required = ends_repeat(answer[None], RULE_NGRAM)[0]
    is_wrong = scores.best != answer
    return is_wrong[is_required].tolist()


def structured_examples(
    template: Template, like: Conversation, kinds: Iterable[str], count: int
) -> list[Example]:
    """Make `count` requests of each kind, with their right answers.

    One that is too long for the model is empty, to keep its place in the paired test.
    """
    examples = []
    for kind in kinds:
        for number in range(count):
            generator = random.Random(f"{kind} {number}")
            request, answer = structured_task(kind, _sample_records(number, generator), generator)
            try:
                examples.append(template.encode(like.with_texts(request, answer)))
            except InputError:
                examples.append(Example([], [], []))
    return examples


def _sample_records(number: int, generator: random.Random) -> Records:
    """Draw a few rows of one of the tables, which take turns by `number`."""
    name = list(_TABLES)[number % len(_TABLES)]
    count = generator.randint(_FEWEST_ROWS, _MOST_ROWS)
    rows: list[dict[str, str | int]] = [{} for _ in range(count)]
    for field, choices in _TABLES[name].items():
        is_constant = len(choices) == 1
        values = [choices[0]] * count if is_constant else generator.sample(choices, count)
        for row, value in zip(rows, values, strict=True):
            row[field] = value
    return Records(name, rows)
