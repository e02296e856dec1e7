"""Padding and ignored positions count for nothing, whatever they hold."""

import numpy as np
import pytest
import torch

from fairseq_ext import ops
from tests import twins
from tests.support import assert_same_loss

N = ops.NO_TOKEN
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_seq_rep_goes_by_value_in_any_container():
    rows = torch.arange(20).remainder(4).expand(2, -1)
    padded = torch.nn.functional.pad(rows, (3, 9), value=N)
    forms = rows.tolist(), rows, list(rows), [list(row) for row in rows], np.asarray(rows), padded
    assert [ops.seq_rep(form) for form in forms] == pytest.approx([13 / 17] * len(forms))


def test_padding_is_no_repeat():
    tokens = torch.tensor([[N, N, N, 5, 6, 5, 6, N, N, N], [7, N, 7, N, 7, N, 1, 2, 3, 4]])
    assert ops.repeat_mask(tokens, 2).nonzero().tolist() == [[0, 5], [0, 6]]
    assert not ops.repeat_mask(tokens[1:], 2, prefix=torch.tensor([[N, N, 7, N]])).any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("form", ["logits", "features", "listed", "triton"])
def test_an_ignored_position_reaches_neither_loss_nor_gradient(poison, smoothing, form):
    torch.manual_seed(0)
    targets = torch.tensor([[N, 3, 4, N, 3, 5], [2, 1, 2, 0, 0, N]])
    ignored = (targets <= 0)[..., None]
    features, weight = (torch.randn(shape, requires_grad=True) for shape in ((2, 6, 4), (7, 4)))
    settings = {"alpha": 0.7, "label_smoothing": smoothing}

    def poisoned(values):
        return values + torch.where(ignored, poison, 0)

    if form == "logits":
        logits = poisoned(features @ weight.T)
        ours = ops.token_unlikelihood_loss(logits, targets, padding_idx=0, **settings)
    else:
        device = DEVICE if form == "triton" else "cpu"
        given = [x.to(device) for x in (poisoned(features), weight, targets.where(targets > 0, N))]
        kind = ops.context_candidates if form == "listed" else ops.ContextCandidates
        candidates = kind(targets.to(device), 0)
        ours = ops.linear_unlikelihood_loss(*given, candidates, triton=form == "triton", **settings)
    plain = twins.token_loss(features @ weight.T, targets.clamp(min=0), 0, 0.7, smoothing)
    assert_same_loss(ours.loss.cpu(), plain, [features, weight])


def test_an_ignored_position_has_no_candidates_that_are_always_penalised():
    found = ops.context_candidates(torch.tensor([[3, N, 0, 4]]), 0, always=[6])
    assert [sorted(row[row >= 0].tolist()) for row in found[0]] == [[6], [], [], [3, 6]]


def test_a_nan_that_counts_still_shows():
    logits = torch.zeros(1, 2, 5)
    targets = torch.tensor([[1, 2]])
    logits[0, 1, 4] = torch.nan
    assert ops.token_unlikelihood_loss(logits, targets).loss.isnan()
