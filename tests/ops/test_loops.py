import pytest
import torch

from fairseq_ext import ops
from fairseq_ext.ops.divergence import Unprojected, kl_divergence, linear_kl_divergence
from tests import twins
from tests.support import assert_same_loss


def random_text(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(0, 3, shape, generator=generator)
    return tokens.masked_fill(torch.rand(shape, generator=generator) < 0.05, ops.NO_TOKEN)


@pytest.mark.parametrize("n", [1, 2, 3, 5, 40])
@pytest.mark.parametrize("given", [0, 2, 25])
def test_the_loop_rule_matches_a_loop(n, given):
    tokens = random_text(n, 8, 30)
    prompt = random_text(given, 8, given)
    found = ops.loop_mask(tokens, n, prompt=prompt if given else None)
    pairs = zip(tokens.tolist(), prompt.tolist(), strict=True)
    assert found.tolist() == [twins.loop_mask(row, n, asked) for row, asked in pairs]


def test_lists_and_quotations_are_spared_but_not_a_quotation_said_again():
    listed = [token for item in range(20, 30) for token in (1, 2, 3, 4, 5, 6, item)]
    assert ops.repeat_mask(torch.tensor([listed])).any()
    assert not ops.loop_mask(torch.tensor([listed]), 8).any()
    line = list(range(12))
    answer = torch.tensor([[*line, 20, *line, 21, *line]])
    prompt = torch.tensor([line * 2])
    assert ops.loop_mask(answer, 8, prompt=prompt)[0].tolist() == [False] * 26 + [True] * 12


@pytest.mark.parametrize("window", [1, 2, 4])
def test_the_pairwise_loss_matches_a_loop(window):
    torch.manual_seed(window)
    tokens = random_text(window, 3, 30)
    logits = (3 * torch.randn(3, 30, 7)).requires_grad_()
    mask = torch.rand(3, 30) < 0.8
    real = mask & (tokens != ops.NO_TOKEN)
    rows = zip(logits, tokens.tolist(), real.tolist(), strict=True)
    spoiled = torch.where(real[..., None], logits, torch.nan)
    ours = ops.pairwise_unlikelihood_loss(spoiled, tokens, mask, window=window)
    assert_same_loss(ours, sum(twins.pairwise_loss(*row, window) for row in rows), [logits])


@pytest.mark.parametrize("window", [1, 9])
def test_nothing_marked_gives_a_zero_with_a_gradient(window):
    logits = torch.randn(2, 4, 5, requires_grad=True)
    tokens = torch.zeros(2, 4, dtype=torch.long)
    loss = ops.pairwise_unlikelihood_loss(logits, tokens, tokens > 0, window=window)
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("frozen", [False, True])
def test_the_fused_divergence_matches_the_plain_one(frozen):
    torch.manual_seed(0)
    features = torch.randn(300, 6, requires_grad=True)
    weight = torch.randn(4000, 6)
    theirs = Unprojected(torch.randn(300, 5), torch.randn(4000, 5))
    left_out = random_text(0, 300)
    weight.requires_grad_(not frozen)
    plain = kl_divergence(theirs.features @ theirs.weight.T, features @ weight.T, left_out).mean()
    fused = linear_kl_divergence(theirs, features, weight, left_out) / 300
    assert_same_loss(fused, plain, [features, weight])
