"""Sentence pairs with their fertilities and original references."""

import logging
from functools import cached_property
from typing import Any

import numpy as np
import torch
from fairseq.data import LanguagePairDataset

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.storage import Rows, joined_rows, tokens_in
from fairseq_ext.errors import InputError
from fairseq_ext.estimates import spread
from fairseq_ext.ops.fertility import MAX_FERTILITY
from fairseq_ext.ops.spare import adjacent_repeats

logger = logging.getLogger(__name__)

_SAMPLE = 2000


class PairDataset(LanguagePairDataset):
    """A batch also holds each of `fertilities` and `references` that is set."""

    fertilities: Rows | None = None
    """In a batch: [batch, source], laid out like `src_tokens`."""
    references: list[str] | None = None
    links: Rows | None = None
    """As `PreparedFolder.links` gives them. No batch has these."""
    _usable: np.ndarray | None = None

    def leave_out_unusable(self) -> None:
        """Keep pairs that teach nothing out of the batches. Line numbers stay as they are."""
        sources = self.src_sizes - 1
        targets = self.tgt_sizes - 1
        usable = (sources > 0) & (targets > 0)
        if self.fertilities is not None:
            usable &= targets <= MAX_FERTILITY * sources
        if not usable.any():
            raise InputError("every training pair has an empty side; check the corpus")
        if not usable.all():
            logger.warning(
                "%d of %d pairs are left out of training: a side is empty, or the target is over "
                "%d times as long as the source",
                (~usable).sum(),
                len(usable),
                MAX_FERTILITY,
            )
        self._usable = usable

    def keep_only(self, lines: list[int]) -> None:
        """Keep all other pairs out of the batches. Line numbers stay as they are."""
        self._usable = np.zeros(len(self), bool)
        self._usable[lines] = True

    def spread(self, count: int, limits: tuple[int, int]) -> list[int]:
        """The lines of at most `count` evenly spaced pairs that a model with these limits takes."""
        fits = (self.src_sizes <= limits[0]) & (self.tgt_sizes <= limits[1])
        lines = np.flatnonzero(fits if self._usable is None else fits & self._usable)
        return [int(lines[i]) for i in spread(len(lines), count)]

    def sample(self, limits: tuple[int, int]) -> tuple[list[np.ndarray], np.ndarray]:
        """Some evenly spaced sources, and the lengths of their targets."""
        lines = self.spread(_SAMPLE, limits)
        return [self.src[i].numpy() for i in lines], self.tgt_sizes[lines]

    @cached_property
    def target_tokens(self) -> torch.Tensor:
        """Each token that a target holds, once."""
        return tokens_in(self.tgt, len(self.tgt_dict))

    def ordered_indices(self) -> np.ndarray:
        indices = super().ordered_indices()
        return indices if self._usable is None else indices[self._usable[indices]]

    def collater(self, samples: list[dict[str, Any]], pad_to_length: Any = None) -> dict[str, Any]:
        batch = super().collater(samples, pad_to_length)
        if not batch:
            return batch
        ids = batch["id"].tolist()
        tokens = batch["net_input"]["src_tokens"]
        batch["lines"] = np.array(ids)  # Unlike `id`, this stays on the host.
        if self.fertilities is not None:
            values = torch.cat([self.fertilities[i] for i in ids])
            real = tokens != self.src_dict.pad()
            batch["fertilities"] = torch.zeros_like(tokens).masked_scatter_(real, values)
            doubles = adjacent_repeats(batch["target"]) & (batch["target"] != self.tgt_dict.pad())
            batch["most_doubles"] = int(doubles.sum(dim=1).max())  # The blanks that a row needs.
        if self.references is not None:
            batch["references"] = [self.references[i] for i in ids]
        return batch


def load_pairs(
    folder: PreparedFolder, split: str, kind: str, training: bool, **layout: object
) -> PairDataset:
    """With targets of this kind. Only training needs any. `layout` is for the stock dataset."""
    parts = folder.with_extra(split, kind)
    targets = None
    sources = joined_rows(map(folder.sources, parts))
    if training or folder.has_targets(split):
        targets = joined_rows(folder.targets(part, kind) for part in parts)
    pairs = PairDataset(
        sources,
        sources.sizes,
        folder.source_dictionary,
        targets,
        None if targets is None else targets.sizes,
        folder.target_dictionary,
        **layout,
    )
    links = [folder.links(part, kind) for part in parts] if training else [None]
    pairs.links = None if any(rows is None for rows in links) else joined_rows(links)
    return pairs
