import numpy as np
import pytest
import torch

from fairseq_ext.runtime.search.ngrams import index_of, perfect_hash

KEYS = {
    "one": np.array([7]),
    "a run": np.arange(5000),
    "multiples of the count": 1001 * np.arange(1000),
    "huge": np.unique(np.random.default_rng(0).integers(256_000**3, size=20_000)),
    "one last token": (np.arange(3000) * 3001 + 5) * 3001 + 2,
}


@pytest.mark.parametrize("name", KEYS)
def test_every_key_is_found_and_no_other(name):
    keys = KEYS[name]
    table = perfect_hash(keys)
    assert index_of(keys, *table).tolist() == [*range(len(keys))]
    others = np.concatenate([keys + 1, 3 * keys])
    found = index_of(others, *table)
    assert (keys[found] == others).tolist() == np.isin(others, keys).tolist()
    assert index_of(*map(torch.from_numpy, (others, *table))).tolist() == found.tolist()
