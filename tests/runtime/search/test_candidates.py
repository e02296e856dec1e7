from itertools import product

import pytest
import torch

from fairseq_ext.ops.fertility import word_probabilities
from fairseq_ext.runtime.search.candidates import likeliest_sequences


@pytest.mark.parametrize("count", [1, 5, 100])
def test_the_likeliest_sequences_match_an_enumeration(count):
    torch.manual_seed(count)
    probabilities = word_probabilities(torch.randn(2, 4, 3), torch.tensor([4, 2]))
    sequences = likeliest_sequences(probabilities.numpy(), count)
    for row, found in zip(probabilities, sequences, strict=True):
        chances = {s: row[range(4), s].prod().item() for s in product(range(3), repeat=4)}
        possible = sorted((s for s in chances if chances[s]), key=chances.get, reverse=True)
        assert list(dict.fromkeys(map(tuple, found.tolist()))) == possible[:count]
