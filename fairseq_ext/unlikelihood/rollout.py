"""Where the criterions' continuations come from, and those of prefixes of the training batch."""

import logging
import random
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.errors import InputError
from fairseq_ext.generate.generation import generate
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import Generated, Rule
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.ops.loops import Tokenizer
from fairseq_ext.ops.padding import right_padded
from fairseq_ext.training.criterion import Log, Sample

logger = logging.getLogger(__name__)

PREFIX_LENGTH = 50
_FEW_ROWS = 0.1


class Rollout(NamedTuple):
    prefixes: Tensor
    """[rollouts, prefix length]; a chat model's prompts are padded on the left."""
    generated: Generated
    """[rollouts, continuation length]; a text that has ended is padded after its end."""
    inputs: dict[str, Tensor]
    """The model's arguments for scoring them: its last outputs then predict `tokens`."""
    may_end: bool = False
    reused: tuple[Hashable, Hashable] | None = None
    """If several updates learn from it: its round, and its batch within that round."""

    @property
    def tokens(self) -> Tensor:
        return self.generated.tokens


class RolloutSource(Protocol):
    """What the criterions do differently for running text or translations, and for a chat model."""

    ends: tuple[int, ...]
    """Tokens that are never penalised, since they end a turn."""
    tokenizer: Tokenizer | None
    """It gives the loop rule the text. Without one, all text is taken for prose."""

    def is_sequence_level(self, model: BaseFairseqModel, sample: Sample, rate: float) -> bool: ...

    def roll_out(
        self, model: BaseFairseqModel, sample: Sample, per_row: int | None, rule: Rule
    ) -> Rollout | None: ...

    def log(self, rollout: Rollout | None) -> Log:
        """Its own counts, under the same keys for every batch."""

    def rehearsals(self, model: BaseFairseqModel, sample: Sample) -> dict[str, Sample | None]:
        """Further batches whose likelihood joins the loss, under the same names for every batch."""

    def load_reference(self, given: str | None, start: str | None) -> BaseFairseqModel | None:
        """From --ul-kl-model and --finetune-from-model. None is the model without its adapters."""


def is_drawn(rate: float) -> bool:
    """fairseq seeds torch with the update's number, so all ranks and micro-batches agree."""
    return random.Random(torch.initial_seed()).random() < rate


class Prefixes:
    """A `RolloutSource` that continues prefixes of the batch's own rows, for `length` tokens."""

    ends: tuple[int, ...] = ()
    tokenizer: Tokenizer | None = None

    def __init__(self, task: FairseqTask, size: int | None, length: int, split: str | None) -> None:
        """By default the prefixes' `size` suits the rows of the training `split`."""
        self._task = task
        self._size = size
        self._length = length
        self._split = split
        self._has_seen_rows = False

    def is_sequence_level(self, model: BaseFairseqModel, sample: Sample, rate: float) -> bool:
        if model.training and rate and not self._has_seen_rows:
            self._has_seen_rows = True
            self._check_rows(sample)
        return model.training and is_drawn(rate)

    def _prefix_size(self, sample: Sample) -> int:
        return self._size or (1 if "prev_output_tokens" in sample["net_input"] else PREFIX_LENGTH)

    def _check_rows(self, sample: Sample) -> None:
        """Few training rows may hold a prefix. Where they are out of reach, go by a batch."""
        size = self._prefix_size(sample)
        dataset = getattr(self._task, "datasets", {}).get(self._split)
        lengths = getattr(dataset, "tgt_sizes", getattr(dataset, "sizes", None))
        is_known = isinstance(lengths, np.ndarray) and lengths.ndim == 1
        lengths = np.asarray(lengths if is_known else [sample["target"].size(1)])
        share = (lengths >= size).mean()
        if share < _FEW_ROWS and is_known and not self._size:
            self._size = max(int(np.median(lengths)) // 2, 1)
            logger.info("the training rows are short, so a prefix has %d tokens", self._size)
        elif share < _FEW_ROWS:
            logger.warning(
                "%s training rows have the %d tokens of a prefix (the longest has %d), so %s "
                "updates will be sequence-level; lower --ul-prefix-length",
                *(f"only {share:.1%} of the" if share else "no", size, lengths.max()),
                "few" if share else "no",
            )

    def roll_out(
        self, model: BaseFairseqModel, sample: Sample, per_row: int | None, rule: Rule
    ) -> Rollout | None:
        """None if no row is long enough.

        A row of L tokens gives its first max(1, L // (size + length)) consecutive prefixes, or up
        to `per_row` of them. A translation has one prefix: the start of its target.
        """
        writer = FairseqModel(model)
        given = sample["net_input"]
        size = self._prefix_size(sample)
        translates = "prev_output_tokens" in given
        key = "prev_output_tokens" if translates else "src_tokens"
        text = given[key].gather(1, right_padded(given[key] == writer.pad))
        lengths = (text != writer.pad).sum(dim=1)
        limit = 1 if translates else per_row or (lengths // (size + self._length)).clamp(min=1)
        counts = (lengths // size).clamp(max=limit)
        most = text.size(1) // size
        wanted = torch.arange(most, device=text.device) < counts[:, None]
        rows, places = wanted.nonzero().unbind(1)
        if len(rows) == 0:
            return None
        prefixes = text[:, : most * size].unflatten(1, (most, size))[rows, places]

        inputs = {name: given[name][rows] for name in ("src_tokens", "src_lengths") if translates}
        ends = (model.decoder.dictionary.eos(),) if translates else ()
        stops = Stops(self._length, ends, at_overflow=False)
        found = generate(writer, prefixes, rule, stops, sources=inputs.get("src_tokens"))
        inputs[key] = torch.cat([prefixes, found.tokens[:, :-1]], dim=1)
        return Rollout(prefixes, found, inputs, translates)

    def log(self, rollout: Rollout | None) -> Log:
        return {}

    def rehearsals(self, model: BaseFairseqModel, sample: Sample) -> dict[str, Sample | None]:
        return {}

    def load_reference(self, given: str | None, start: str | None) -> BaseFairseqModel:
        if not (path := given or start):
            raise InputError("--ul-kl-weight needs --finetune-from-model or --ul-kl-model")
        dictionaries = self._task.source_dictionary, self._task.target_dictionary
        return Checkpoint(Path(path)).build(*dictionaries)
