"""The unlikelihood losses of Welleck et al. (2019). All are sums over positions, in nats."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_ext.extras import require
from fairseq_ext.gpu.guard import FastPath, relative_difference, worst_difference
from fairseq_ext.ops.candidates import ContextCandidates
from fairseq_ext.ops.chunks import CPU_ROWS, ChunkedLayer, saved_gradients
from fairseq_ext.ops.loss_kernel import (
    LossWeights,
    at_least_single,
    loss_in_place,
    narrow_loss_in_place,
)
from fairseq_ext.ops.padding import NO_TOKEN
from fairseq_ext.ops.selection import Selection

Candidates = Tensor | ContextCandidates
_Kernel = Callable[[Tensor, int, Tensor, Tensor, LossWeights, float | None], Tensor]
"""It has the arguments and the result of `narrow_loss_in_place`."""

TRITON_LOSS = FastPath("the Triton loss")

_TRITON_MODULE = "fairseq_ext.ops.triton_loss"
_CHECKED_ROWS = 64  # About so many rows of a chunk serve to check the Triton kernel.
_SLOT_BYTES = 13  # For each place of a chunk's candidates: its token, its logit and a boolean.
_SLOTS_AT_ONCE = 2**22  # So many places of candidates are listed at a time.


class LossTerms(NamedTuple):
    """Scalars. Only `loss` carries a gradient; the others are for the log."""

    loss: Tensor
    nll: Tensor
    """The plain negative log-likelihood, without smoothing or penalty."""
    penalty: Tensor
    """The sum of -log(1 - p) over the candidates, before alpha."""


class _Rows(NamedTuple):
    """The inputs of a loss, with one row for each position."""

    values: Tensor
    """[rows, any] logits or features."""
    targets: Tensor
    """[rows]"""
    candidates: Candidates
    """[rows, width >= 1]"""


def token_unlikelihood_loss(
    logits: Tensor,
    targets: Tensor,
    *,
    alpha: float = 1.0,
    padding_idx: int = NO_TOKEN,
    label_smoothing: float = 0.0,
) -> LossTerms:
    """Cross-entropy, plus alpha times the penalty on each row's earlier targets.

    Args:
        logits: [batch, time, vocabulary]; position t predicts `targets[:, t]`.
        targets: [batch, time]. A position with `padding_idx` or `NO_TOKEN` is ignored.
    """
    return unlikelihood_loss(
        logits,
        targets.masked_fill(targets == padding_idx, NO_TOKEN),
        ContextCandidates(targets, padding_idx),
        alpha=alpha,
        label_smoothing=label_smoothing,
    )


def sequence_unlikelihood_loss(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """Sum -log(1 - p(token)) over the marked positions of decoded text.

    Args:
        logits: [batch, time, vocabulary]; position t predicts `tokens[:, t]`.
        tokens: [batch, time]
        mask: [batch, time] booleans, such as `repeat_mask(tokens)`.
    """
    marked = Selection(mask)
    candidates = marked.rows(tokens, NO_TOKEN)[:, None]
    return unlikelihood_loss(marked.rows(logits), targets=None, candidates=candidates).loss


def unlikelihood_loss(
    logits: Tensor,
    targets: Tensor | None,
    candidates: Candidates | None,
    *,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
) -> LossTerms:
    """-log p(target) - alpha * sum of log(1 - p(candidate)), for any candidates.

    Args:
        logits: [..., vocabulary]; log-probabilities serve as well.
        targets: [...], with `NO_TOKEN` where there is no likelihood term. None: nowhere.
        candidates: [..., width], distinct at each position and filled up with `NO_TOKEN`; or
            `ContextCandidates`.
        label_smoothing: as in fairseq, the share of the target spread over the *other* tokens.
    """
    rows = _flatten(logits, targets, candidates)
    weights = LossWeights(alpha, label_smoothing)
    with_gradient = torch.is_grad_enabled()
    loss, nll, penalty = _FromLogits.apply(
        rows.values, rows.targets, rows.candidates, weights, with_gradient
    )
    return LossTerms(loss, nll, penalty)


def linear_unlikelihood_loss(
    features: Tensor,
    weight: Tensor,
    targets: Tensor | None,
    candidates: Candidates | None,
    *,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    triton: bool | None = None,
) -> LossTerms:
    """`unlikelihood_loss` of `features @ weight.T`, in chunks: the logits never exist whole.

    Args:
        features: [..., width]
        weight: [vocabulary, width]
        triton: whether to use the Triton kernel. By default a GPU does, if the kernel passes its
            check at first use.
    """
    rows = _flatten(features, targets, candidates)
    features = _zero_ignored_rows(rows)
    kernel = _choose_kernel(weight, triton)
    weights = LossWeights(alpha, label_smoothing)
    with_gradient = torch.is_grad_enabled()
    loss, nll, penalty = _FromFeatures.apply(
        features, weight, rows.targets, rows.candidates, weights, with_gradient, kernel
    )
    return LossTerms(loss, nll, penalty)


def _zero_ignored_rows(rows: _Rows) -> Tensor:
    """Return the features, with zeros in each row that has neither target nor candidate.

    Such a row's gradient is 0, but that times a NaN among its features is not.
    """
    if isinstance(rows.candidates, Tensor):
        has_candidates = (rows.candidates >= 0).any(dim=1)
    else:
        has_candidates = rows.candidates.real_rows()
    is_counted = has_candidates | (rows.targets >= 0)
    if is_counted.is_cpu and is_counted.all():
        return rows.values
    return torch.where(is_counted[:, None], rows.values, 0)


def _choose_kernel(weight: Tensor, triton: bool | None) -> _Kernel:
    if triton:
        return require(_TRITON_MODULE, "triton").loss_in_place
    if triton is None and weight.is_cuda:
        return _checked_triton
    return narrow_loss_in_place


def _checked_triton(
    logits: Tensor,
    words: int,
    targets: Tensor,
    candidates: Tensor,
    weights: LossWeights,
    scale: float | None,
) -> Tensor:
    """Run the Triton kernel if it passes its check, and else `narrow_loss_in_place`."""

    def fast() -> Tensor:
        kernel = import_module(_TRITON_MODULE).loss_in_place
        return kernel(logits, words, targets, candidates, weights, scale)

    def plain() -> Tensor:
        return narrow_loss_in_place(logits, words, targets, candidates, weights, scale)

    def check() -> float:
        rows = slice(None, None, max(len(logits) // _CHECKED_ROWS, 1))

        def run_on_copy(kernel: _Kernel) -> tuple[Tensor, Tensor]:
            copy = logits[rows].clone(memory_format=torch.contiguous_format)
            sums = kernel(copy, words, targets[rows], candidates[rows], weights, scale)
            return sums, copy

        fast_sums, fast_gradient = run_on_copy(import_module(_TRITON_MODULE).loss_in_place)
        plain_sums, plain_gradient = run_on_copy(narrow_loss_in_place)
        of_sums = relative_difference(fast_sums, plain_sums)
        if scale is None:
            return of_sums
        return worst_difference(of_sums, relative_difference(fast_gradient, plain_gradient))

    # Each of these choices compiles another kernel.
    kind = (weights.label_smoothing > 0, scale is None)
    return TRITON_LOSS.run(logits.device, logits.dtype, kind, check, fast, plain)


def _flatten(values: Tensor, targets: Tensor | None, candidates: Candidates | None) -> _Rows:
    """Give one row to each position, and put `NO_TOKEN` for missing targets or candidates."""
    positions = values.shape[:-1]
    nothing = torch.full(positions, NO_TOKEN, device=values.device)
    if targets is None:
        targets = nothing
    if candidates is None or candidates.shape[-1] == 0:
        candidates = nothing[..., None]
    if targets.shape != positions or candidates.shape[:-1] != positions:
        raise ValueError(
            f"scores {list(values.shape)}, targets {list(targets.shape)} and candidates "
            f"{list(candidates.shape)} must cover the same positions"
        )
    if isinstance(candidates, Tensor):
        candidates = candidates.reshape(-1, candidates.size(-1))
    return _Rows(values.reshape(-1, values.size(-1)), targets.reshape(-1), candidates)


def _split_sums(ctx: Any, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn a kernel's [3] sums into the outputs of an autograd function."""
    # Copies, not views, since fairseq multiplies the loss of a dummy batch in place.
    loss, nll, penalty = (value.clone() for value in sums)
    ctx.mark_non_differentiable(nll, penalty)
    return loss, nll, penalty


class _FromLogits(torch.autograd.Function):
    """Takes the gradient during the forward pass, on a copy of the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        candidates: Candidates,
        weights: LossWeights,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradient = logits.to(at_least_single(logits.dtype), copy=True)
        sums = gradient.new_zeros(3)
        step = max(_SLOTS_AT_ONCE // candidates.shape[-1], CPU_ROWS)
        for start in range(0, len(logits), step):
            rows = slice(start, start + step)
            sums += loss_in_place(
                gradient[rows], targets[rows], candidates[rows], weights, with_gradient
            )
        ctx.save_for_backward(gradient)
        return _split_sums(ctx, sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return gradient * loss_gradient, None, None, None, None


class _FromFeatures(torch.autograd.Function):
    """Takes both gradients during the forward pass, while a chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        targets: Tensor,
        candidates: Candidates,
        weights: LossWeights,
        with_gradient: bool,
        kernel: _Kernel,
    ) -> tuple[Tensor, Tensor, Tensor]:
        largest = 1 + abs(weights.alpha)
        layer = ChunkedLayer(features, weight, with_gradient=with_gradient, largest=largest)
        sums = features.new_zeros(3, dtype=layer.sum_dtype)
        scale = layer.scale if with_gradient else None
        with torch.autocast(features.device.type, enabled=False):
            for rows, logits in layer.chunks(_SLOT_BYTES * candidates.shape[-1]):
                sums += kernel(logits, layer.words, targets[rows], candidates[rows], weights, scale)
                if with_gradient:
                    layer.add_gradient(rows, logits)
                del logits  # Else two chunks could be held at once.
        layer.save_gradients(ctx)
        return _split_sums(ctx, sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        feature_gradient, weight_gradient = saved_gradients(ctx, loss_gradient)
        return feature_gradient, weight_gradient, None, None, None, None, None
