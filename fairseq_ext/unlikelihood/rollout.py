"""Where the criterions' continuations come from, and those of prefixes of the training batch."""

import logging
import random
from collections.abc import Callable, Hashable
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
from fairseq_ext.ops.padding import padding_last_order
from fairseq_ext.training.criterion import Log, Sample

logger = logging.getLogger(__name__)

PREFIX_LENGTH = 50
_FEW_ROWS = 0.1  # If a smaller share of the training rows holds a prefix, the prefix is too long.

Likelihood = Callable[[Sample], Tensor]
"""Gives the summed loss of a batch's targets, without a penalty."""


class Reuse(NamedTuple):
    """What tells a rollout from others, if several updates learn from it."""

    round: Hashable
    batch: Hashable
    """Which batch of that round it is."""


class Rollout(NamedTuple):
    """A batch of texts that the model has written, or of true texts that are scored like those."""

    prefixes: Tensor
    """[rollouts, prefix length]; a chat model's prompts are padded on the left."""
    generated: Generated
    """[rollouts, continuation length]; a text that has ended is padded after its end."""
    inputs: dict[str, Tensor]
    """The model's arguments for scoring them: its last outputs then predict `tokens`."""
    may_end: bool = False
    """Whether a text may be shorter than the others."""
    reuse: Reuse | None = None

    @property
    def tokens(self) -> Tensor:
        return self.generated.tokens

    def select(self, rows: list[int]) -> "Rollout":
        """Return a rollout of some of the texts."""
        index = torch.tensor(rows, device=self.tokens.device)
        inputs = {name: values[index] for name, values in self.inputs.items()}
        reuse = self.reuse and self.reuse._replace(batch=(self.reuse.batch, *rows))
        return Rollout(self.prefixes[index], self.generated.at(index), inputs, self.may_end, reuse)


class Rehearsed(NamedTuple):
    """The likelihood of further batches, which joins the loss."""

    losses: list[Tensor]
    tokens: int
    log: Log
    """It has the same keys for every batch."""


class RolloutSource(Protocol):
    """What the criterions do differently for running text or translations, and for a chat model."""

    ends: tuple[int, ...]
    """Tokens that are never penalised, since they end a turn."""
    tokenizer: Tokenizer | None
    """It gives the loop rule the text. Without one, all text is taken for prose."""

    def is_sequence_level(self, model: BaseFairseqModel, sample: Sample, rate: float) -> bool:
        """Decide whether this batch is scored on rollouts, as a share `rate` of updates are."""

    def roll_out(
        self, model: BaseFairseqModel, sample: Sample, per_row: int | None, rule: Rule
    ) -> Rollout | None:
        """Have the model write up to `per_row` texts for each row. None: no row allows one."""

    def true_text(self, sample: Sample) -> Rollout:
        """Return the batch's targets as texts without a prefix, one for each position's output."""

    def log(self, rollout: Rollout | None) -> Log:
        """Return the source's own sums, under the same keys for every batch.

        fairseq reduces a criterion's logs through its class, which knows no source. So a task that
        brings its own source also reduces these keys, and those of `rehearse`.
        """

    def rehearse(
        self, model: BaseFairseqModel, sample: Sample, likelihood: Likelihood
    ) -> Rehearsed | None:
        """Score the further batches that go with this one. A source without any gives None."""

    def load_reference(self, given: str | None, start: str | None) -> BaseFairseqModel | None:
        """Load the model of --ul-kl-model (`given`), or else of --finetune-from-model (`start`).

        None stands for the trained model without its adapters.
        """


def draw_sequence_level(rate: float) -> bool:
    """Draw whether this update is sequence-level.

    fairseq seeds torch with the update's number, so all ranks and micro-batches agree.
    """
    return random.Random(torch.initial_seed()).random() < rate


class Prefixes:
    """A `RolloutSource` that continues prefixes of the batch's own rows, for `length` tokens."""

    ends: tuple[int, ...] = ()
    tokenizer: Tokenizer | None = None

    def __init__(self, task: FairseqTask, size: int | None, length: int, split: str | None) -> None:
        """Take prefixes of `size` tokens, which by default suits the training `split`."""
        self._task = task
        self._size = size
        self._length = length
        self._split = split
        self._has_seen_rows = False

    def is_sequence_level(self, model: BaseFairseqModel, sample: Sample, rate: float) -> bool:
        if model.training and rate and not self._has_seen_rows:
            self._has_seen_rows = True
            self._fit_size_to_rows(sample)
        return model.training and draw_sequence_level(rate)

    def _prefix_size(self, sample: Sample) -> int:
        if self._size:
            return self._size
        return 1 if _is_translation(sample) else PREFIX_LENGTH

    def _fit_size_to_rows(self, sample: Sample) -> None:
        """If few training rows hold a prefix, shorten the default one, or else warn."""
        size = self._prefix_size(sample)
        lengths = self._training_row_lengths()
        can_shorten = lengths is not None and not self._size
        if lengths is None:  # Go by this batch.
            lengths = np.asarray([sample["target"].size(1)])
        share = (lengths >= size).mean()
        if share >= _FEW_ROWS:
            return
        if can_shorten:
            self._size = max(int(np.median(lengths)) // 2, 1)
            logger.info("the training rows are short, so a prefix has %d tokens", self._size)
            return
        how_many_rows = f"only {share:.1%} of the" if share else "no"
        how_many_updates = "few" if share else "no"
        logger.warning(
            "%s training rows have the %d tokens of a prefix (the longest has %d), so %s "
            "updates will be sequence-level; lower --ul-prefix-length",
            how_many_rows,
            size,
            lengths.max(),
            how_many_updates,
        )

    def _training_row_lengths(self) -> np.ndarray | None:
        """Return the target length of each training row, if the dataset tells them."""
        dataset = getattr(self._task, "datasets", {}).get(self._split)
        attribute = "tgt_sizes" if hasattr(dataset, "tgt_sizes") else "sizes"
        lengths = getattr(dataset, attribute, None)
        if isinstance(lengths, np.ndarray) and lengths.ndim == 1:
            return lengths
        return None

    def roll_out(
        self, model: BaseFairseqModel, sample: Sample, per_row: int | None, rule: Rule
    ) -> Rollout | None:
        """Continue prefixes of the batch's rows, or return None if no row is long enough.

        A row of L tokens gives its first max(1, L // (size + length)) consecutive prefixes, or up
        to `per_row` of them. A translation has one prefix: the start of its target.
        """
        writer = FairseqModel(model)
        net_input = sample["net_input"]
        translates = _is_translation(sample)
        text_key = "prev_output_tokens" if translates else "src_tokens"
        if translates:
            per_row = 1
        size = self._prefix_size(sample)
        prefixes, rows = self._cut_prefixes(net_input[text_key], writer.pad, size, per_row)
        if len(prefixes) == 0:
            return None

        inputs = {}
        sources = None
        ends: tuple[int, ...] = ()
        if translates:
            sources = net_input["src_tokens"][rows]
            inputs = {"src_tokens": sources, "src_lengths": net_input["src_lengths"][rows]}
            ends = (model.decoder.dictionary.eos(),)
        stops = Stops(self._length, ends, at_overflow=False)
        generated = generate(writer, prefixes, rule, stops, sources=sources)
        inputs[text_key] = torch.cat([prefixes, generated.tokens[:, :-1]], dim=1)
        return Rollout(prefixes, generated, inputs, may_end=translates)

    def _cut_prefixes(
        self, text: Tensor, pad: int, size: int, per_row: int | None
    ) -> tuple[Tensor, Tensor]:
        """Return the [prefixes, size] prefixes of [batch, time] text, and the row of each."""
        text = text.gather(1, padding_last_order(text == pad))
        lengths = (text != pad).sum(dim=1)
        if per_row:
            counts = (lengths // size).clamp(max=per_row)
        else:
            with_continuation = (lengths // (size + self._length)).clamp(min=1)
            counts = (lengths // size).clamp(max=with_continuation)
        block_count = text.size(1) // size
        blocks = text[:, : block_count * size].reshape(len(text), block_count, size)
        is_prefix = torch.arange(block_count, device=text.device) < counts[:, None]
        rows, places = is_prefix.nonzero().unbind(1)
        return blocks[rows, places], rows

    def true_text(self, sample: Sample) -> Rollout:
        targets = sample["target"]
        return Rollout(targets[:, :0], Generated(targets), sample["net_input"], may_end=True)

    def log(self, rollout: Rollout | None) -> Log:
        return {}

    def rehearse(self, model: BaseFairseqModel, sample: Sample, likelihood: Likelihood) -> None:
        return None

    def load_reference(self, given: str | None, start: str | None) -> BaseFairseqModel:
        path = given or start
        if not path:
            raise InputError("a KL term needs --finetune-from-model or --ul-kl-model")
        checkpoint = Checkpoint(Path(path))
        return checkpoint.build_model(self._task.source_dictionary, self._task.target_dictionary)


def _is_translation(sample: Sample) -> bool:
    return "prev_output_tokens" in sample["net_input"]
