"""A split's prompts and given answers, in batches that come round after round."""

import math
from collections.abc import Sequence
from itertools import zip_longest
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
    """The prompts of a split, and any answers that are given.

    A batch has those answers as `target`, with `NO_TOKEN` at the prompt and the padding. A row's
    size allows for an answer of `answer_length` by the model.
    """

    def __init__(self, examples: list[Example], answer_length: int) -> None:
        self.examples = examples
        self.has_answers = any(example.answer for example in examples)
        sizes = []
        for example in examples:
            with_own_answer = len(example.prompt) + answer_length
            with_given_answer = len(example.context) + len(example.answer)
            sizes.append(max(with_own_answer, with_given_answer))
        self.sizes = np.array(sizes)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int | Draw) -> Draw:
        return index if isinstance(index, Draw) else Draw(int(index), round=None)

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
            "round": self._describe_round(draws[0].round),
            "prompts": padded([example.prompt for example in rows], NO_TOKEN, left=True),
            "split_has_answers": self.has_answers,
            **batch_of_answers(rows),
        }

    def _describe_round(self, batch_round: Round | None) -> dict[str, object] | None:
        """Return a round and all its prompts as a dictionary, which fairseq can move."""
        if batch_round is None:
            return None
        prompts = [self.examples[prompt_id].prompt for prompt_id in batch_round.ids]
        return {"epoch": batch_round.epoch, "ids": batch_round.ids, "prompts": prompts}


def batch_of_answers(examples: list[Example]) -> Sample:
    """Return the inputs and targets with which a model is scored on the given answers."""
    inputs = []
    targets = []
    for example in examples:
        if example.answer:
            inputs.append((example.context + example.answer)[:-1])
        else:  # The row is one token long, and predicts nothing.
            inputs.append(example.prompt[:1])
        within_context = [NO_TOKEN] * max(len(example.context) - 1, 0)
        row_targets = within_context + example.answer
        targets.append(row_targets or [NO_TOKEN])
    return {
        "net_input": {"src_tokens": padded(inputs, NO_TOKEN)},
        "target": padded(targets, NO_TOKEN),
        "ntokens": sum(len(example.answer) for example in examples),
    }


def plan_rounds(
    batches: Sequence[Sequence[int]],
    epoch: int,
    generator: np.random.Generator,
    size: int,
    passes: int,
    ranks: int,
) -> list[list[Draw]]:
    """Order an epoch's batches, for fairseq to deal out to the ranks in turn.

    Each rank's batches form rounds of about `size` prompts, and each round comes `passes` times.
    """
    shuffled = [batches[number] for number in generator.permutation(len(batches))]
    prompt_count = sum(len(batch) for batch in batches)
    round_count = max(round(prompt_count / ranks / size), 1)
    step_count = math.ceil(len(batches) / ranks)  # In one step, each rank takes a batch.

    plan: list[list[Draw]] = []
    for steps in np.array_split(np.arange(step_count), round_count):
        each_rank = []
        for rank in range(ranks):
            places = steps * ranks + rank
            own_batches = [shuffled[place] for place in places if place < len(shuffled)]
            each_rank.append(_as_round(own_batches, epoch))
        one_pass: list[list[Draw]] = []
        # In the last step, a rank may get an empty batch.
        for step_batches in zip_longest(*each_rank, fillvalue=[]):
            one_pass += step_batches
        plan += one_pass * passes
    return plan


def _as_round(batches: list[Sequence[int]], epoch: int) -> list[list[Draw]]:
    """Turn batches of ids into batches of draws that all belong to one round."""
    ids: list[int] = []
    for batch in batches:
        ids += [int(prompt_id) for prompt_id in batch]
    shared_round = Round(epoch, tuple(ids))
    draws = []
    for batch in batches:
        draws.append([Draw(int(prompt_id), shared_round) for prompt_id in batch])
    return draws
