"""The check of structured text: whether a model still repeats what such text must repeat.

A *required repeat* is a token that ends 8 tokens which a right answer has held before. The columns
`frames` and `unseen-frames` give the share of those that a model gets wrong under a search, when it
is given the right answer so far. The records are model-written.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import Figures, bootstrap_mean
from fairseq_ext.generate.rules import GenerationConfig, Progress
from fairseq_ext.hf.causal.template import Example, Template
from fairseq_ext.models.protocol import Autoregressive, first_weight
from fairseq_ext.ops.loops import RULE_NGRAM
from fairseq_ext.ops.padding import padded
from fairseq_ext.ops.repetition import ends_repeat
from fairseq_ext.training.modes import evaluating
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
    model: Autoregressive,
    template: Template,
    like: Conversation,
    count: int,
    seed: int,
    searches: dict[str, GenerationConfig],
) -> dict[str, Figures]:
    """Find, for each search by its name, the share of required repeats that it gets wrong.

    Args:
        like: a conversation whose settings of the template the examples take.
        count: the examples of each kind.
        seed: for the searches that sample.
    """
    figures: dict[str, Figures] = {name: {} for name in searches}
    generator = torch.Generator().manual_seed(seed)
    for column, kinds in _KINDS_BY_COLUMN.items():
        examples = structured_examples(template, like, kinds, count)
        required = []
        wrong: dict[str, list[int]] = {name: [] for name in searches}
        for example in tqdm(examples, desc=column, disable=not examples):
            places = _find_required_repeats(example)
            required.append(len(places))
            mistakes = _count_mistakes(model, example, places, searches, generator)
            for name in searches:
                wrong[name].append(mistakes[name])
        if any(required):
            for name in searches:
                figures[name][column] = bootstrap_mean(wrong[name], required)
    return figures


def _find_required_repeats(example: Example) -> list[int]:
    """List the places in an example's answer at which it must repeat itself."""
    if not example.answer:
        return []
    is_required = ends_repeat(torch.tensor([example.answer]), RULE_NGRAM)[0]
    return is_required.nonzero()[:, 0].tolist()


def _count_mistakes(
    model: Autoregressive,
    example: Example,
    places: list[int],
    searches: dict[str, GenerationConfig],
    generator: torch.Generator,
) -> dict[str, int]:
    """Count the places of an answer at which each search chooses another token than the right one.

    The model reads the answer once. Each place is then a row of one step of decoding.
    """
    if not places:
        return dict.fromkeys(searches, 0)
    device = first_weight(model).device
    scores = _logits_at(model, example, places)
    padding = scores.size(1)
    scores = F.pad(scores, (0, 1), value=-torch.inf)  # A column for the padding.
    answers_so_far = [example.answer[:place] for place in places]
    texts_so_far = [example.context + answer for answer in answers_so_far]
    progress = Progress(
        text=padded(texts_so_far, padding, left=True).to(device),
        continuation=padded(answers_so_far, padding, left=True).to(device),
        uniforms=torch.rand(len(places), generator=generator).to(device),
        totals=scores.new_zeros(len(places), 1),
    )
    right = torch.tensor(example.answer)[places]
    mistakes = {}
    for name, search in searches.items():
        one_step = replace(search, beam=1)  # With the text given, a beam has nothing to compare.
        choice = one_step.choose(scores.clone(), progress, padding)
        mistakes[name] = int((choice.chosen.tokens.cpu() != right).sum())
    return mistakes


def _logits_at(model: Autoregressive, example: Example, places: list[int]) -> Tensor:
    """Return the [places, vocabulary] logits for some tokens of an example's answer."""
    text = example.context + example.answer[: places[-1]]
    positions = [len(example.context) + place - 1 for place in places]
    with evaluating(model.module):
        tokens = torch.tensor([text], device=first_weight(model).device)
        return model.logits(model.features(tokens)[0, positions]).float()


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
