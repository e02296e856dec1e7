"""Cutting a batch into micro-batches."""

import pytest
import torch

from fairseq_ext.training.micro_batches import Share, split_batch


@pytest.mark.parametrize(("ranks", "cuts"), [(2, 2), (3, 2), (2, 5)])
def test_a_ranks_rows_that_are_cut_again_share_the_batchs_items_once(ranks, cuts):
    sample = {"id": torch.arange(7), "target": torch.full((7, 3), 5), "net_input": {}}
    items = list(range(23))
    dealt = []
    for rows in split_batch(sample, ranks, pad=1):
        for micro_batch in split_batch(rows, cuts, pad=1):
            share = Share.of(micro_batch)
            assert share.ids == list(range(7))
            dealt += items[share.number :: share.total]
    assert sorted(dealt) == items
