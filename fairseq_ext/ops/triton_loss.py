"""`loss_kernel.loss_in_place` as one Triton kernel, with a program for each row.

That module explains the method, and its names are used here. The kernel reads and writes the logits
in their own precision, and reckons in single precision. Importing this module needs `triton`.
It has been compiled and interpreted, but has never run on a card.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_ext.ops.loss_kernel import LossWeights

BLOCK = 8192  # So many logits are read at a time,
SLOTS = 1024  # and so many candidates.
WARPS = 16


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """Return log(1 + x). Near 0, where 1 + x would lose its digits, a series gives it."""
    series = x * (1 - x * (0.5 - x / 3))
    return tl.where(tl.abs(x) < 0.01, series, tl.log(1 + x))


@triton.jit
def _find_leader(
    logits: tl.tensor,
    words: tl.tensor,
    candidates: tl.tensor,
    listed: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
) -> tuple:
    """Return the likeliest candidate or -1, its logit, and the highest id among the candidates.

    It also writes each candidate's logit to `listed`.
    """
    leader = -1
    leader_logit = -float("inf")
    highest = -1
    start = 0
    while start < width:
        slots = start + tl.arange(0, SLOTS)
        tokens = tl.load(candidates + slots, slots < width, -1).to(tl.int32)
        known = (tokens >= 0) & (tokens < words)
        values = tl.load(logits + tokens, known, 0).to(tl.float32)
        values = tl.where(known, values, -float("inf"))
        tl.store(listed + slots, values, slots < width)
        best = tl.max(values)
        best_token = tl.max(tl.where(values == best, tokens, -1))
        leader = tl.where(best > leader_logit, best_token, leader)
        leader_logit = tl.maximum(leader_logit, best)
        highest = tl.maximum(highest, tl.max(tokens))
        start += SLOTS
    return leader, leader_logit, highest


@triton.jit
def _sum_others(
    logits: tl.tensor,
    words: tl.tensor,
    readable: tl.tensor,
    leader: tl.tensor,
    SMOOTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """Return the peak of the logits but the leader's, and their sum of exp(logit - peak).

    The third result is the sum of all logits, if SMOOTH.
    """
    peak = -3e38  # Finite, or -inf would be taken from -inf.
    others_sum = 0.0
    total = 0.0
    start = 0
    while start < words:
        columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        # A mask by `words`, which may be odd, would split the loads into single values.
        values = tl.load(logits + columns, columns < readable, 0).to(tl.float32)
        if SMOOTH:
            total += tl.sum(values)
        values = tl.where((columns < words) & (columns != leader), values, -float("inf"))
        higher = tl.maximum(peak, tl.max(values))
        others_sum = others_sum * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
        start += BLOCK
    return peak, others_sum, total


@triton.jit
def _sum_candidates(
    candidates: tl.tensor,
    listed: tl.tensor,
    width: tl.tensor,
    leader: tl.tensor,
    leader_penalty: tl.tensor,
    top: tl.tensor,
    log_sum: tl.tensor,
    SLOTS: tl.constexpr,
) -> tuple:
    """Return the row's whole penalty, and the sum of p / (1 - p) over all but the leader."""
    penalty = leader_penalty
    odds_sum = 0.0
    start = 0
    while start < width:
        slots = start + tl.arange(0, SLOTS)
        tokens = tl.load(candidates + slots, slots < width, -1)
        values = tl.load(listed + slots, slots < width, -float("inf"))
        p = tl.where(tokens == leader, 0.0, tl.exp((values - top) - log_sum))
        penalty -= tl.sum(_log1p(-p))
        odds_sum += tl.sum(p / (1 - p))
        start += SLOTS
    return penalty, odds_sum


@triton.jit
def _write_terms(terms: tl.tensor, loss: tl.tensor, nll: tl.tensor, penalty: tl.tensor) -> None:
    tl.store(terms, loss)
    tl.store(terms + 1, nll)
    tl.store(terms + 2, penalty)


@triton.jit
def _write_dense_gradient(
    logits: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    readable: tl.tensor,
    peak: tl.tensor,
    factor: tl.tensor,
    shift: tl.tensor,
    loss_scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrite each logit with the gradient of a token that is neither target nor candidate."""
    start = 0
    while start < words:
        columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < readable, 0).to(tl.float32)
        gradient = tl.where(columns < words, tl.exp(values - peak) * factor - shift, 0.0)
        tl.store(logits + columns, gradient * loss_scale, columns < stride)
        start += BLOCK


@triton.jit(do_not_specialize=["width"])
def loss_rows(
    logits: tl.tensor,
    targets: tl.tensor,
    candidates: tl.tensor,
    listed: tl.tensor,
    terms: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    smoothing: tl.tensor,
    spread: tl.tensor,
    loss_scale: tl.tensor,
    SMOOTH: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Write a row's three sums to `terms`, and if GRADIENT its gradient over its logits.

    `logits` is [rows, stride], of which `words` columns count. `candidates` is [rows, width], and
    `listed` is as much room for their logits. `terms` is [rows, 3].
    """
    row = tl.program_id(0).to(tl.int64)
    logits = logits + row * stride
    candidates = candidates + row * width
    listed = listed + row * width
    target = tl.load(targets + row).to(tl.int32)
    has_target = (target >= 0) & (target < words)
    target_logit = tl.load(logits + target, has_target, 0).to(tl.float32)
    leader, leader_logit, highest = _find_leader(logits, words, candidates, listed, width, SLOTS)
    # An ignored row may hold NaN, so it is read as zeros.
    readable = stride * tl.where(tl.maximum(target, highest) >= 0, 1, 0)
    peak, others_sum, total = _sum_others(logits, words, readable, leader, SMOOTH, BLOCK)
    tl.debug_barrier()  # All threads have now read the logits, and written `listed`.

    leader_odds = (leader_logit - peak) - tl.log(others_sum)
    # The log of a sum of two terms is the log of the larger one, plus this.
    correction = _log1p(tl.exp(-tl.abs(leader_odds)))
    top = tl.maximum(peak, leader_logit)
    log_sum = tl.maximum(leader_logit - top, (peak - top) + tl.log(others_sum)) + correction
    leader_penalty = tl.maximum(leader_odds, 0.0) + correction
    penalty, odds_sum = _sum_candidates(
        candidates, listed, width, leader, leader_penalty, top, log_sum, SLOTS
    )

    nll = tl.where(has_target, log_sum - (target_logit - top), 0.0)
    likelihood = nll
    if SMOOTH:
        uniform_nll = tl.where(has_target, log_sum - (total / words - top), 0.0)
        likelihood = (1 - smoothing - spread) * nll + spread * words * uniform_nll
    # A kernel cannot raise. A token outside the vocabulary makes the loss NaN.
    valid = tl.maximum(target, highest) < words
    loss = tl.where(valid, likelihood + alpha * penalty, float("nan"))
    _write_terms(terms + 3 * row, loss, nll, penalty)

    if GRADIENT:
        likelihood_weight = tl.where(has_target, 1.0, 0.0)
        scale = likelihood_weight - alpha * odds_sum
        p_leader = 1 / (1 + tl.exp(-leader_odds))
        p_others = 1 / (1 + tl.exp(leader_odds))
        factor = (p_others * scale - alpha * p_leader) / others_sum
        shift = likelihood_weight * spread
        at_target = smoothing + spread - 1
        _write_dense_gradient(
            logits, words, stride, readable, peak, factor, shift, loss_scale, BLOCK
        )

        # These entries are small differences of large terms, so they are reckoned anew, and
        # rounded only once. A candidate that is also the target is written last.
        tl.debug_barrier()
        target_gradient = tl.exp(target_logit - peak) * factor + at_target - shift
        tl.store(logits + target, target_gradient * loss_scale, has_target)
        tl.debug_barrier()
        start = 0
        while start < width:
            slots = start + tl.arange(0, SLOTS)
            tokens = tl.load(candidates + slots, slots < width, -1)
            values = tl.load(listed + slots, slots < width, -float("inf"))
            p = tl.exp((values - top) - log_sum)
            sparse = tl.exp(values - peak) * factor + alpha * p / (1 - p)
            sparse = tl.where(tokens == leader, p_leader * (scale + alpha), sparse)
            sparse += tl.where(tokens == target, at_target, 0.0) - shift
            tl.store(logits + tokens, sparse * loss_scale, (tokens >= 0) & (tokens < words))
            start += SLOTS


def loss_in_place(
    logits: Tensor,
    words: int,
    targets: Tensor,
    candidates: Tensor,
    weights: LossWeights,
    scale: float | None,
) -> Tensor:
    """Do what `loss_kernel.narrow_loss_in_place` does.

    The logits must be contiguous, and in half or single precision.
    """
    listed = torch.empty(candidates.shape, dtype=torch.float32, device=logits.device)
    terms = listed.new_empty(len(logits), 3)
    smoothing = float(weights.label_smoothing)
    with torch.cuda.device(logits.device if logits.is_cuda else -1):
        loss_rows[(len(logits),)](
            logits,
            targets.contiguous(),
            candidates.contiguous(),
            listed,
            terms,
            words=words,
            stride=logits.size(1),
            width=candidates.size(1),
            alpha=float(weights.alpha),
            smoothing=smoothing,
            spread=smoothing / max(words - 1, 1),
            loss_scale=1.0 if scale is None else scale,
            SMOOTH=smoothing > 0,
            GRADIENT=scale is not None,
            BLOCK=BLOCK,
            SLOTS=SLOTS,
            num_warps=WARPS,
        )
    return terms.sum(dim=0)
