"""How far one distribution over tokens is from another."""

import torch
from torch import Tensor


def kl_divergence(reference: Tensor, logits: Tensor, left_out: Tensor) -> Tensor:
    """The sum over rows of KL(reference || model), in nats.

    Args:
        reference, logits: [rows, vocabulary] logits.
        left_out: [rows] a token that both distributions are renormalised without, or a negative
            number. Its logit gets no gradient.
    """
    rows = (left_out >= 0).nonzero()[:, 0]
    lowest = torch.tensor(-1e30, device=logits.device)  # -inf would give 0 * inf.
    theirs, ours = (
        x.float().index_put((rows, left_out[rows]), lowest).log_softmax(dim=1)
        for x in (reference, logits)
    )
    return torch.nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True)


def frequency_divergence(counts: Tensor, other: Tensor) -> float:
    """The Jensen-Shannon divergence of two [vocabulary] counts, in bits: 0 to 1."""
    shares = torch.stack([counts / counts.sum(), other / other.sum()]).double()
    entropy_of_mean = torch.special.entr(shares.mean(dim=0)).sum()
    mean_entropy = torch.special.entr(shares).sum(dim=1).mean()
    return float((entropy_of_mean - mean_entropy) / torch.tensor(2.0).log())
