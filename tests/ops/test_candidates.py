import pytest
import torch

from fairseq_ext.ops import NO_TOKEN, context_candidates, repeat_mask, seq_rep
from fairseq_ext.ops.repetition import uniq_seq
from tests import twins


def listed(candidates):
    return [[sorted(set(c) - {NO_TOKEN}) for c in row] for row in candidates.tolist()]


def test_candidates_are_the_earlier_targets_of_the_same_row():
    found = context_candidates(torch.tensor([[5, 6, 5, 7], [8, 9, 0, 0]]), padding_idx=0)
    assert listed(found) == [[[], [5], [6], [5, 6]], [[], [8], [], []]]


@pytest.mark.parametrize("padding_idx", [0, 1, 4])
@pytest.mark.parametrize(
    "options", [{}, {"window": 0}, {"window": 3}, {"never": [2], "always": [3, 9, 9], "window": 4}]
)
def test_candidates_match_a_loop_and_count_each_token_once(padding_idx, options):
    targets = torch.randint(6, (5, 14), generator=torch.Generator().manual_seed(padding_idx))
    found = context_candidates(targets, padding_idx, **options).tolist()
    for row, ours in zip(targets.tolist(), found, strict=True):
        for t, tokens in enumerate(ours):
            expected = twins.candidates(row, t, padding_idx, **options)
            assert sorted(c for c in tokens if c != NO_TOKEN) == sorted(expected)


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


def test_senseless_sizes_are_refused():
    tokens = torch.ones(1, 3, dtype=torch.long)
    with pytest.raises(ValueError, match="window"):
        context_candidates(tokens, window=-1)
    with pytest.raises(ValueError, match="n-gram"):
        repeat_mask(tokens, 0)


def test_a_window_narrows_the_candidates():
    assert context_candidates(torch.arange(5000)[None], window=7).shape == (1, 5000, 7)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 1)])
def test_rows_too_short_for_a_candidate(shape):
    found = context_candidates(torch.ones(shape, dtype=torch.long))
    assert found.shape[:2] == shape and (found == NO_TOKEN).all()
