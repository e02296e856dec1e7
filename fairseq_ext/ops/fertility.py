"""Fertilities: how often each source token is copied into the decoder's input."""

import torch
from torch import Tensor

MAX_FERTILITY = 49


def copy_positions(fertilities: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Find the source position that each output position copies.

    Args:
        fertilities: [batch, source], 0 at padding, which may be on either side.

    Returns:
        [batch, width] source positions, and [batch, width] booleans, true within the output.
    """
    ends = fertilities.cumsum(dim=1)
    output = torch.arange(width, device=ends.device)
    return _passed(ends[:, None], output[:, None]), output < ends[:, -1:]


def _passed(bounds: Tensor, values: Tensor) -> Tensor:
    """How many of [..., n] rising bounds, the last aside, are at most [..., 1] values: [...].

    That is `searchsorted`, which ONNX lacks. Slicing the last bound off could leave none, and
    ONNX Runtime 1.21 to 1.23 give the sum of nothing a wrong shape.
    """
    return (bounds <= values).sum(dim=-1).clamp(max=bounds.size(-1) - 1)


def steps(ends: Tensor) -> Tensor:
    """The inverse of `cumsum` over the last dimension."""
    return ends - torch.cat([torch.zeros_like(ends[..., :1]), ends[..., :-1]], dim=-1)


def average_fertilities(probabilities: Tensor) -> Tensor:
    """The rounded expected fertility: [..., classes] -> [...]."""
    return _expected(probabilities).round().long()


def running_fertilities(probabilities: Tensor) -> Tensor:
    """Round the running sum of the expected fertilities: [..., source, classes] -> [..., source].

    Two tokens that each have half a chance of the same output word then get one copy together,
    where rounding each alone gives them none or two.
    """
    return steps(_expected(probabilities).cumsum(dim=-1).round().long())


def likeliest_fertilities(probabilities: Tensor) -> Tensor:
    """[..., classes] -> [...]"""
    return probabilities.argmax(dim=-1)


RULES = {
    "argmax": likeliest_fertilities,
    "average": average_fertilities,
    "running": running_fertilities,
}
"""From probabilities [batch, source, classes] to fertilities [batch, source]."""


def _expected(probabilities: Tensor) -> Tensor:
    classes = torch.arange(probabilities.size(-1), device=probabilities.device)
    return (probabilities * classes).sum(dim=-1)


def uniform_fertilities(fertilities: Tensor, real: Tensor) -> Tensor:
    """Spread the same number of copies evenly: of T words, word t copies round(t * T' / T) of T'.

    End-of-sentence keeps its copy. `fertilities`, `real` and the result are [..., source].
    """
    rank = real.long().cumsum(dim=-1)
    words = rank[..., -1:] - 1
    is_word = real & (rank <= words)
    length = (fertilities * is_word).sum(dim=-1, keepdim=True)
    # The outputs up to word i are those with t * T' / T < i + 1/2.
    ends = (((2 * rank + 1) * length - 1) // (2 * words).clamp(min=1)).clamp(min=0).minimum(length)
    ends = ends * (rank > 0)
    return torch.where(is_word, steps(ends), fertilities)


def word_probabilities(logits: Tensor, lengths: Tensor) -> Tensor:
    """The softmax of [batch, source, classes], certain of 0 from each row's end-of-sentence on."""
    probabilities = logits.float().softmax(dim=-1)
    is_word = torch.arange(logits.size(1), device=logits.device) < lengths[:, None] - 1
    certain = torch.arange(logits.size(2), device=logits.device) == 0
    return torch.where(is_word[..., None], probabilities, certain.float())


def sample_fertilities(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Turn uniform draws into fertilities, through the inverse of the distribution function.

    Args:
        probabilities: [batch, source, classes]
        uniforms: [batch, samples, source], in [0, 1).

    Returns:
        [batch, samples, source]
    """
    cumulative = probabilities.cumsum(dim=-1)[:, None]
    return _passed(cumulative, uniforms[..., None] * cumulative[..., -1:])


def make_decodable(fertilities: Tensor, p_zero: Tensor, lengths: Tensor, limit: int) -> Tensor:
    """Bring predicted fertilities into the form that the decoder was trained on.

    End-of-sentence gets 1 and padding 0. If no word has a copy, the word least likely to be dropped
    gets one. Copies past `limit` output tokens are cut.

    Args:
        fertilities: [batch, candidates, source], for sources that are padded on the right.
        p_zero: [batch, source] probability of fertility 0.
        lengths: [batch] source lengths, end-of-sentence included.
    """
    position = torch.arange(fertilities.size(2), device=fertilities.device)
    last = (lengths - 1)[:, None]
    is_word = position < last  # [batch, source]
    words = fertilities * is_word[:, None]
    safest = is_word & (position == p_zero.masked_fill(~is_word, 2).argmin(dim=1, keepdim=True))
    words = words + (safest[:, None] & (words.sum(dim=2, keepdim=True) == 0))
    return steps(words.cumsum(dim=2).clamp(max=limit - 1)) + (position == last)[:, None]
