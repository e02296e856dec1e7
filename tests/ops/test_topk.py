import pytest
import torch

from fairseq_ext.ops.topk import blocked_top_k


@pytest.mark.parametrize("columns", [4, 5, 16, 97, 128, 7792, 8000])
@pytest.mark.parametrize("last", [-torch.inf, -1, 0, 2])
def test_it_matches_topk_and_in_ties_argmax(columns, last):
    generator = torch.Generator().manual_seed(columns)
    values = torch.randn(200, columns, generator=generator).mul(2).round()
    values[::2, :4] += 5
    bias = torch.zeros(columns)
    bias[:4] = torch.tensor([-torch.inf, 0, -torch.inf, last])
    best = blocked_top_k(values, 1, columns, bias, 4)[1]
    assert torch.equal(best[:, 0], (values + bias).argmax(dim=1))
    found, places = blocked_top_k(values, 4, columns, bias, 4)
    assert torch.equal(found, (values + bias).topk(4)[0])
    assert torch.equal(found, (values + bias).gather(1, places))
    assert (places.sort()[0].diff() > 0).all()


@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [0, 3, 50, 127])
def test_an_overflow_anywhere_in_a_row_shows_in_its_best_value(value, column, k):
    values = torch.zeros(2, 128)
    bias = torch.zeros(128)
    values[0, column] = value
    bias[:3] = -torch.inf
    assert blocked_top_k(values, k, 128, bias, 4)[0][:, 0].isfinite().tolist() == [False, True]
