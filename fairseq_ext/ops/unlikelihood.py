"""The unlikelihood losses of Welleck et al. (2019). All are sums over positions, in nats."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_ext.extras import require
from fairseq_ext.gpu.guard import FastPath, difference, worst
from fairseq_ext.ops.candidates import NO_TOKEN, ContextCandidates
from fairseq_ext.ops.chunks import CPU_ROWS, ChunkedLayer, saved_gradients
from fairseq_ext.ops.loss_kernel import (
    Weights,
    at_least_single,
    loss_in_place,
    narrow_loss_in_place,
)
from fairseq_ext.ops.selection import Selection

Candidates = Tensor | ContextCandidates

TRITON_LOSS = FastPath("the Triton loss")

_TRITON_MODULE = "fairseq_ext.ops.triton_loss"
_CHECKED_ROWS = 64
_SLOT_BYTES = 13  # For each place of a chunk's candidates: its token, its logit and a boolean.
_SLOTS_AT_ONCE = 2**22


class LossTerms(NamedTuple):
    """Scalars. Only `loss` carries a gradient; the others are for the log."""

    loss: Tensor
    nll: Tensor
    """The plain negative log-likelihood, without smoothing or penalty."""
    penalty: Tensor
    """The sum of -log(1 - p) over the candidates, before alpha."""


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
    """The sum of -log(1 - p(token)) over the marked positions of decoded text.

    Args:
        logits: [batch, time, vocabulary]; position t predicts `tokens[:, t]`.
        tokens: [batch, time]
        mask: [batch, time] booleans, such as `repeat_mask(tokens)`.
    """
    marked = Selection(mask)
    return unlikelihood_loss(marked.rows(logits), None, marked.rows(tokens, NO_TOKEN)[:, None]).loss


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
    weights = Weights(alpha, label_smoothing)
    return LossTerms(*_FromLogits.apply(*rows, weights, torch.is_grad_enabled()))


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
    rows, targets, candidates = _flatten(features, targets, candidates)
    # An ignored row's gradient is 0, but that times a NaN among its features is not.
    listed = (candidates >= 0).any(dim=1) if isinstance(candidates, Tensor) else candidates.real()
    counted = listed | (targets >= 0)
    if not (counted.is_cpu and counted.all()):
        rows = torch.where(counted[:, None], rows, 0)
    kernel = narrow_loss_in_place
    if triton:
        kernel = require(_TRITON_MODULE, "triton").loss_in_place
    elif triton is None and weight.is_cuda:
        kernel = _checked_triton
    weights = Weights(alpha, label_smoothing)
    train = torch.is_grad_enabled()
    return LossTerms(
        *_FromFeatures.apply(rows, weight, targets, candidates, weights, train, kernel)
    )


def _checked_triton(
    logits: Tensor,
    words: int,
    targets: Tensor,
    candidates: Tensor,
    weights: Weights,
    scale: float | None,
) -> Tensor:
    def on(kernel: Callable[..., Tensor], values: Tensor, rows: slice = slice(None)) -> Tensor:
        return kernel(values, words, targets[rows], candidates[rows], weights, scale)

    def triton(*arguments: Any) -> Tensor:
        return import_module(_TRITON_MODULE).loss_in_place(*arguments)

    def check() -> float:
        rows = slice(None, None, max(len(logits) // _CHECKED_ROWS, 1))
        ours, plain = (logits[rows].clone(memory_format=torch.contiguous_format) for _ in range(2))
        sums = difference(on(triton, ours, rows), on(narrow_loss_in_place, plain, rows))
        return sums if scale is None else worst(sums, difference(ours, plain))

    kind = weights.label_smoothing > 0, scale is None
    return TRITON_LOSS.run(
        logits.device,
        logits.dtype,
        kind,
        check,
        lambda: on(triton, logits),
        lambda: on(narrow_loss_in_place, logits),
    )


def _flatten(
    values: Tensor, targets: Tensor | None, candidates: Candidates | None
) -> tuple[Tensor, Tensor, Candidates]:
    """Give one row to each position: [rows, values], [rows] and [rows, width >= 1]."""
    positions = values.shape[:-1]
    nothing = torch.full(positions, NO_TOKEN, device=values.device)
    targets = nothing if targets is None else targets
    if candidates is None or candidates.shape[-1] == 0:
        candidates = nothing[..., None]
    if targets.shape != positions or candidates.shape[:-1] != positions:
        raise ValueError(
            f"scores {list(values.shape)}, targets {list(targets.shape)} and candidates "
            f"{list(candidates.shape)} must cover the same positions"
        )
    if isinstance(candidates, Tensor):
        candidates = candidates.reshape(-1, candidates.size(-1))
    return values.reshape(-1, values.size(-1)), targets.reshape(-1), candidates


def _outputs(ctx: Any, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Copies, not views, since fairseq multiplies the loss of a dummy batch in place.
    loss, nll, penalty = (value.clone() for value in sums)
    ctx.mark_non_differentiable(nll, penalty)
    return loss, nll, penalty


class _FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        candidates: Candidates,
        weights: Weights,
        train: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradient = logits.to(at_least_single(logits.dtype), copy=True)
        sums = gradient.new_zeros(3)
        step = max(_SLOTS_AT_ONCE // candidates.shape[-1], CPU_ROWS)
        for start in range(0, len(logits), step):
            rows = slice(start, start + step)
            sums += loss_in_place(gradient[rows], targets[rows], candidates[rows], weights, train)
        ctx.save_for_backward(gradient)
        return _outputs(ctx, sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * scale, None, None, None, None


class _FromFeatures(torch.autograd.Function):
    """Takes both gradients during the forward pass, while a chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        targets: Tensor,
        candidates: Candidates,
        weights: Weights,
        train: bool,
        kernel: Callable[..., Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        layer = ChunkedLayer(features, weight, train, largest=1 + abs(weights.alpha))
        sums = features.new_zeros(3, dtype=layer.wide)
        scale = layer.scale if train else None
        with torch.autocast(features.device.type, enabled=False):
            for rows, logits in layer.chunks(_SLOT_BYTES * candidates.shape[-1]):
                sums += kernel(logits, layer.words, targets[rows], candidates[rows], weights, scale)
                if train:
                    layer.add_gradient(rows, logits)
                del logits  # Else two chunks could be held at once.
        layer.save(ctx)
        return _outputs(ctx, sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *saved_gradients(ctx, scale), *[None] * 5
