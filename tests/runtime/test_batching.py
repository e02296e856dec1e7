from itertools import pairwise

import numpy as np
import pytest

from fairseq_ext.runtime.batching import by_length


@pytest.mark.parametrize("most_padding", [None, 0, 9])
def test_batches_keep_to_their_size_and_are_full(most_padding):
    sizes = np.random.default_rng(0).integers(0, 300, 200)
    batches = list(by_length(sizes, 280, most_padding))
    assert sorted(np.concatenate([rows for rows, _ in batches])) == list(range(200))

    def fits(rows):
        padded = len(rows) * sizes[rows].max()
        return padded <= 280 and (
            most_padding is None or padded - sizes[rows].sum() <= most_padding
        )

    assert all(
        width == sizes[rows].max() and (len(rows) == 1 or fits(rows)) for rows, width in batches
    )
    assert not any(fits([*rows, after[0]]) for (rows, _), (after, _) in pairwise(batches))
