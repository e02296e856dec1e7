"""Fertilities: how often each source token is copied into the decoder's input."""

import torch
from torch import Tensor

MAX_FERTILITY = 49

_ABOVE_ANY_PROBABILITY = 2


def copy_positions(fertilities: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Find the source position that each output position copies.

    Args:
        fertilities: [batch, source], 0 at padding, which may be on either side.

    Returns:
        [batch, width] source positions, and [batch, width] booleans, true within the output.
    """
    ends = fertilities.cumsum(dim=1)
    output = torch.arange(width, device=ends.device)
    positions = _search_sorted(ends[:, None], output[:, None])
    return positions, output < ends[:, -1:]


def _search_sorted(bounds: Tensor, values: Tensor) -> Tensor:
    """Count the [..., n] rising bounds, the last aside, that are at most [..., 1] values: [...].

    That is `searchsorted`, which ONNX lacks. Slicing the last bound off could leave none, and
    ONNX Runtime 1.21 to 1.23 give the sum of nothing a wrong shape.
    """
    return (bounds <= values).sum(dim=-1).clamp(max=bounds.size(-1) - 1)


def increments(sums: Tensor) -> Tensor:
    """Undo `cumsum` over the last dimension."""
    previous = torch.cat([torch.zeros_like(sums[..., :1]), sums[..., :-1]], dim=-1)
    return sums - previous


def average_fertilities(probabilities: Tensor) -> Tensor:
    """Round each expected fertility: [..., classes] -> [...]."""
    return _expected(probabilities).round().long()


def running_fertilities(probabilities: Tensor) -> Tensor:
    """Round the running sum of the expected fertilities: [..., source, classes] -> [..., source].

    Two tokens that each have half a chance of the same output word then get one copy together,
    where rounding each alone gives them none or two.
    """
    ends = _expected(probabilities).cumsum(dim=-1).round().long()
    return increments(ends)


def likeliest_fertilities(probabilities: Tensor) -> Tensor:
    """Take each token's likeliest fertility: [..., classes] -> [...]."""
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
    rank = real.long().cumsum(dim=-1)  # From 1; it is 0 at padding on the left.
    words = rank[..., -1:] - 1
    is_word = real & (rank <= words)
    length = (fertilities * is_word).sum(dim=-1, keepdim=True)
    # The outputs up to word i are those with t * T' / T < i + 1/2.
    ends = ((2 * rank + 1) * length - 1) // (2 * words).clamp(min=1)
    ends = ends.clamp(min=0).minimum(length)
    ends = ends * (rank > 0)
    return torch.where(is_word, increments(ends), fertilities)


def spare_copies(
    fertilities: Tensor, real: Tensor, spare: float, limit: int, least: Tensor | None = None
) -> Tensor:
    """Add `spare` copies a word, rounding their running sum, up to `limit` output tokens.

    That makes an output longer than it needs to be, and `ctc.without_fillers` shortens it again.
    End-of-sentence gets none. A word that would have under its `least` copies takes them from the
    next words that can spare some. The tensors and the result are [..., source].
    """
    rank = real.long().cumsum(dim=-1)
    is_word = real & (rank < rank[..., -1:])
    plain_ends = (fertilities * is_word).cumsum(dim=-1)
    spare_so_far = (spare * rank.float()).ceil().long()
    ends = plain_ends + spare_so_far
    if least is not None:
        # Each word has its least copies if the surplus over them never falls.
        least_ends = (least * real).cumsum(dim=-1)
        surplus = (ends - least_ends).clamp(min=0)
        ends = least_ends + _running_maximum(surplus)
    widened = increments(ends.clamp(max=limit - 1))
    has_output = fertilities.any(dim=-1, keepdim=True)
    return torch.where(is_word & has_output, widened, fertilities)


def _running_maximum(counts: Tensor) -> Tensor:
    """Return `cummax` of [..., source] counts that are not negative. ONNX lacks that operator."""
    place = torch.arange(counts.size(-1), device=counts.device)
    is_up_to = place <= place[:, None]  # [source, source]
    counts_up_to = counts.float()[..., None, :] * is_up_to
    return counts_up_to.amax(dim=-1).long()


def word_probabilities(logits: Tensor, lengths: Tensor) -> Tensor:
    """Take the softmax of [batch, source, classes], certain of 0 from each end-of-sentence on."""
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
    return _search_sorted(cumulative, uniforms[..., None] * cumulative[..., -1:])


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
    copies = fertilities * is_word[:, None]

    drop_chances = p_zero.masked_fill(~is_word, _ABOVE_ANY_PROBABILITY)
    is_safest = is_word & (position == drop_chances.argmin(dim=1, keepdim=True))
    is_empty = copies.sum(dim=2, keepdim=True) == 0
    copies = copies + (is_safest[:, None] & is_empty)

    ends = copies.cumsum(dim=2).clamp(max=limit - 1)
    is_end_of_sentence = position == last
    return increments(ends) + is_end_of_sentence[:, None]
