import pytest
import torch

from fairseq_ext.ops import repeat_mask, seq_rep
from fairseq_ext.ops.repetition import uniq_seq
from tests import twins


def test_the_last_ngram_counts():
    tokens = torch.tensor([[1, 2, 3, 9, 1, 2]])
    assert repeat_mask(tokens, 2).int().tolist() == [[0, 0, 0, 0, 1, 1]]
    assert repeat_mask(tokens, 2, onsets_only=True).int().tolist() == [[0, 0, 0, 0, 1, 0]]


@pytest.mark.parametrize("n", [1, 2, 4, 30])
@pytest.mark.parametrize("given", [0, 7])
def test_repeat_mask_matches_a_loop(n, given):
    text = torch.randint(3, (20, 25), generator=torch.Generator().manual_seed(n))
    found = repeat_mask(text[:, given:], n, prefix=text[:, :given])
    assert found.tolist() == [twins.repeat_mask(r[given:], n, r[:given]) for r in text.tolist()]


def test_seq_rep_averages_over_the_texts_that_have_an_ngram():
    texts = ["ababab", "abc", "z"]
    assert seq_rep(texts, 2) == pytest.approx((3 / 5 + 0) / 2)
    assert seq_rep(texts, 7) is None
    assert uniq_seq(texts) == 4
