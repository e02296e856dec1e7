import pytest
import torch

from fairseq_ext.ops.argmax import blocked_argmax


@pytest.mark.parametrize("columns", [4, 5, 16, 97, 128, 7792, 8000])
@pytest.mark.parametrize("last", [-torch.inf, -1, 0, 2])
def test_it_matches_argmax_also_in_ties(columns, last):
    generator = torch.Generator().manual_seed(columns)
    values = torch.randn(200, columns, generator=generator).mul(2).round()
    values[::2, :4] += 5
    bias = torch.zeros(columns)
    bias[:4] = torch.tensor([-torch.inf, -torch.inf, -torch.inf, last])
    assert torch.equal(blocked_argmax(values, columns, bias, 4), (values + bias).argmax(dim=1))
