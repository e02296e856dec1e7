"""How far one distribution over tokens is from another."""

import torch
from torch import Tensor


def kl_divergence(reference: Tensor, logits: Tensor, left_out: Tensor) -> Tensor:
    """Each row's KL(reference || model), in nats: [rows].

    Args:
        reference, logits: [rows, vocabulary] logits.
        left_out: [rows] a token that both distributions are renormalised without, or a negative
            number. Its logit gets no gradient.
    """
    place, leaves = left_out.clamp(min=0)[:, None], left_out[:, None] >= 0
    theirs, ours = (  # -inf would give 0 * inf.
        x.scatter(1, place, x.gather(1, place).masked_fill(leaves, -1e30)).log_softmax(dim=1)
        for x in (reference.float(), logits.float())
    )
    return torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(dim=1)


def frequency_divergence(counts: Tensor, other: Tensor) -> float:
    """The Jensen-Shannon divergence of two [vocabulary] counts, in bits: 0 to 1."""
    shares = torch.stack([counts / counts.sum(), other / other.sum()]).double()
    entropy_of_mean = torch.special.entr(shares.mean(dim=0)).sum()
    mean_entropy = torch.special.entr(shares).sum(dim=1).mean()
    return float((entropy_of_mean - mean_entropy) / torch.tensor(2.0).log())
