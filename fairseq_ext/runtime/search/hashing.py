"""A perfect hash of integers, as two arrays. A search of sorted keys would mostly wait for memory.

A key falls into a small bucket. Each bucket has a modulus of its own, which sends its keys to slots
that no other key has.
"""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A numpy array or a torch tensor."""

_EMPTY = -1


def perfect_hash(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The [buckets] moduli and the [slots] indices of distinct [keys], for `index_of`."""
    counts = range(len(keys) + 1, len(keys) + 7)  # One that suits the keys' pattern crowds them.
    count = min(counts, key=lambda n: np.bincount(keys % n, minlength=1).max())
    buckets = keys % count
    sizes = np.bincount(buckets, minlength=count)
    order = np.argsort(buckets)
    starts = sizes.cumsum() - sizes
    random = np.random.default_rng(0)
    moduli = np.ones(count, np.int32)
    indices = np.full(2 * count + 256, _EMPTY, np.int32)
    claims = indices.copy()
    for size in range(sizes.max(), 0, -1):  # The largest buckets need the most room.
        (waiting,) = np.nonzero(sizes == size)
        while len(waiting):
            moduli[waiting] = random.integers(len(indices) // 2, len(indices), len(waiting))
            members = order[starts[waiting, None] + np.arange(size)]
            slots = ~keys[members] % moduli[waiting, None]
            claims[slots] = members
            fits = ((claims[slots] == members) & (indices[slots] == _EMPTY)).all(axis=1)
            indices[slots[fits]] = members[fits]
            waiting = waiting[~fits]
    return moduli, indices


def index_of(keys: Array, moduli: Array, indices: Array) -> Array:
    """Where each key is among those that were hashed. An unknown key gets the index of another."""
    return indices.take(~keys % moduli.take(keys % len(moduli)))  # `~` moves the small keys too.
