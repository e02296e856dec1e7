"""The GPU of the tests notices what the others rely on it for."""

import pytest
import torch

from tests.gpu.card import IS_REAL, counting, on_gpu


def test_the_card_and_the_host_do_not_mix():
    with on_gpu():
        x = torch.ones(3, device="cuda")
        assert (2 * x).is_cuda and not x.cpu().is_cuda
        with pytest.raises(RuntimeError):
            x + torch.ones(3)
        with pytest.raises(TypeError):
            x.numpy()


@pytest.mark.parametrize(
    "read",
    [
        lambda x: float(x[0]),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.nonzero(),
        lambda x: x.new_tensor([1]),
    ],
)
def test_waits_are_counted(read):
    with on_gpu():
        x = torch.ones(3, device="cuda")
        with counting() as quiet:
            (x + 1).view(1, 3).sum()
        with counting() as seen:
            read(x)
    assert (quiet.launches, quiet.waits) == (2, [])
    assert len(seen.waits) == 1


def test_a_graph_keeps_to_its_memory_and_its_numbers():
    with on_gpu():
        x = torch.ones(2, device="cuda")
        total = torch.zeros(2, device="cuda")
        step = 1
        first = x[:]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total.add_(x * step)
        assert total.tolist() == [0, 0]
        first.fill_(3)
        x.data = torch.zeros_like(x)
        step = 5
        graph.replay()
        assert total.tolist() == [3, 3]


@pytest.mark.skipif(IS_REAL, reason="on a card, only `Graphs` tidies up after this")
def test_a_capture_refuses_a_wait():
    with on_gpu(), pytest.raises(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda").item()
