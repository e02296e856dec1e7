"""Counts from a student's training text, which its checkpoint holds beside the weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SAVED = "version1."  # fairseq's --store-ema passes over a key with this word, and fails on others.


class Counts(nn.Module):
    """Integer arrays on the host. They are no buffers, so nothing moves or rounds them.

    A checkpoint that lacks them leaves them as they are.
    """

    _ARRAYS: tuple[str, ...] = ("keys", "counts", "texts")
    keys: np.ndarray
    """[entries], rising."""
    counts: np.ndarray
    """[entries]"""
    texts: np.ndarray
    """The checksums of the texts that have been counted."""

    def __init__(self, size: int, most: int) -> None:
        """Keys below `size` are single tokens, and stay. Of the others, the `most` common do."""
        super().__init__()
        self.size = size
        self._most = most
        self.clear()

    def clear(self) -> None:
        self.keys, self.counts, self.texts = (
            np.zeros(0, t) for t in (np.int64, np.int32, np.int64)
        )
        self._changed()

    def add(self, text: int, find_keys: Callable[[], np.ndarray]) -> None:
        """Count the keys of the text with this checksum, unless that has been done."""
        if text in self.texts:
            return
        new, counts = np.unique(find_keys(), return_counts=True)
        keys, places = np.unique(np.concatenate([self.keys, new]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, counts])).astype(np.int32)
        kept = self._is_worth_keeping(keys, counts)
        ranked = np.sort(counts[kept & (keys >= self.size)])
        if len(ranked) > self._most:  # Equal counts go together, so no entry outlives its context.
            kept &= (counts > ranked[-self._most - 1]) | (keys < self.size)
        self.keys, self.counts, self.texts = keys[kept], counts[kept], np.append(self.texts, text)
        self._changed()

    def _is_worth_keeping(self, keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return counts > 0

    def _changed(self) -> None:
        """Renew what is derived from the arrays."""

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for name in self._ARRAYS:
            state[prefix + _SAVED + name] = torch.from_numpy(getattr(self, name))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if prefix + _SAVED + "keys" in state:
            for name in self._ARRAYS:
                setattr(self, name, state[prefix + _SAVED + name].cpu().numpy().copy())
            self._changed()

    def __deepcopy__(self, _: object) -> "Counts":
        """A copy of the model, such as that of --store-ema, shares them."""
        return self
