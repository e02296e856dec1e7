"""Students with and without the counts of a training text."""

from unittest import mock

import numpy as np
import torch

from fairseq_ext.nat.student import shortlist
from fairseq_ext.runtime.search.ngrams import ngram_keys
from tests.support import EOS


def use_counts(student):
    """Give an untrained student the n-grams of a random text and links, if it can have them."""
    decoder = student.decoder
    random = np.random.default_rng(0)
    text = random.choice([EOS, *range(4, 16)], 300, p=random.dirichlet(np.ones(13)))
    if decoder.ngrams is not None:
        decoder.ngrams.add(0, lambda: ngram_keys(np.append(text, EOS), 16))
        decoder.ngrams.set_bonus(2)
        decoder.ngrams._symbols = [*"abcdefghijklmnO", "1"]  # Its own would all count as numbers.
    if decoder.shortlist is not None:
        sources = random.integers(4, 16, 300)
        targets = 4 + (sources + random.integers(2, size=300)) % 12
        decoder.shortlist.links.add(0, lambda: shortlist.link_keys(sources, targets, 16))
        with mock.patch.multiple(shortlist, _BLOCK=4, _ALWAYS_COMMON=3, _MISSED_SHARE=0.5):
            decoder.shortlist.add(torch.arange(4, 16))


def as_format_2(path, out):
    """Write a student to `out` as it was stored before it had counts."""
    state = torch.load(path, weights_only=True)
    state["model"] = {name: x for name, x in state["model"].items() if x.is_floating_point()}
    state["cfg"]["model"].nat_format = 2
    for name in ("ngram_weight", "verify"):
        del state["cfg"]["task"][name]
    torch.save(state, out)
    return out
