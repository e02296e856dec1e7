"""A split's prompts and given answers, in batches that come round after round."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from fairseq.data import FairseqDataset

from fairseq_ext.hf.causal.template import Example
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.padding import padded
from fairseq_ext.training.criterion import Sample


class Round(NamedTuple):
    """The prompts that a process answers at once, since decoding is cheaper in large batches."""

    epoch: int
    ids: tuple[int, ...]


class Draw(NamedTuple):
    """An index of the dataset that knows its round."""

    id: int
    round: Round | None


class ChatDataset(FairseqDataset):
    """A sample has the given answers as `target`, with `NO_TOKEN` at the prompt and the padding."""

    def __init__(self, examples: list[Example], answer_length: int) -> None:
        """A row's size allows for an answer of `answer_length` by the model."""
        self.examples = examples
        self.has_answers = any(example.answer for example in examples)
        self.sizes = np.array(
            [max(len(e.prompt) + answer_length, len(e.context) + len(e.answer)) for e in examples]
        )

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int | Draw) -> Draw:
        return index if isinstance(index, Draw) else Draw(int(index), None)

    def num_tokens(self, index: int) -> int:
        return self.sizes[index]

    size = num_tokens

    def ordered_indices(self) -> np.ndarray:
        return self.sizes.argsort(kind="stable")

    def collater(self, draws: list[Draw]) -> Sample:
        if not draws:
            return {}
        rows = [self.examples[draw.id] for draw in draws]
        return {
            "id": torch.tensor([draw.id for draw in draws]),
            "round": draws[0].round and self._describe(draws[0].round),
            "prompts": padded([example.prompt for example in rows], NO_TOKEN, left=True),
            "split_has_answers": self.has_answers,
            **given_answers(rows),
        }

    def _describe(self, whole: Round) -> dict[str, object]:
        return whole._asdict() | {"prompts": [self.examples[i].prompt for i in whole.ids]}


def given_answers(rows: list[Example]) -> Sample:
    # A row without an answer is one token long, and predicts nothing.
    inputs = [(e.context + e.answer)[:-1] if e.answer else e.prompt[:1] for e in rows]
    targets = [[NO_TOKEN] * max(len(e.context) - 1, 0) + e.answer or [NO_TOKEN] for e in rows]
    return {
        "net_input": {"src_tokens": padded(inputs, NO_TOKEN)},
        "target": padded(targets, NO_TOKEN),
        "ntokens": sum(len(example.answer) for example in rows),
    }


def in_rounds(
    batches: Sequence[Sequence[int]],
    epoch: int,
    generator: np.random.Generator,
    size: int,
    passes: int,
    ranks: int,
) -> list[list[Draw]]:
    """An epoch's batches, for fairseq to deal out to the ranks in turn.

    Each rank's batches form rounds of about `size` prompts, and each round comes `passes` times.
    """
    shuffled = [batches[i] for i in generator.permutation(len(batches))]
    count = max(round(sum(map(len, batches)) / ranks / size), 1)
    steps: list[tuple[list[Draw], ...]] = []
    for part in np.array_split(np.arange(-(-len(batches) // ranks)), count):
        shares = []
        for rank in range(ranks):
            own = [shuffled[i] for i in part * ranks + rank if i < len(shuffled)]
            whole = Round(epoch, tuple(int(i) for batch in own for i in batch))
            shares.append([[Draw(int(i), whole) for i in batch] for batch in own])
        steps += list(zip_longest(*shares, fillvalue=[])) * passes
    return list(chain.from_iterable(steps))
