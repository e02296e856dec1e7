"""The unlikelihood losses of Welleck et al. (2019). All are sums over positions, in nats."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_ext.extras import require
from fairseq_ext.ops.candidates import NO_TOKEN, context_candidates
from fairseq_ext.ops.loss_kernel import TorchPasses, Weights, at_least_single, loss_in_place
from fairseq_ext.ops.products import linear, prefers_onednn

_MIN_CHUNK_ROWS = 256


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
        targets: [batch, time]
    """
    return unlikelihood_loss(
        logits,
        targets.masked_fill(targets == padding_idx, NO_TOKEN),
        context_candidates(targets, padding_idx),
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
    return unlikelihood_loss(logits[mask], None, tokens[mask][:, None]).loss


def unlikelihood_loss(
    logits: Tensor,
    targets: Tensor | None,
    candidates: Tensor | None,
    *,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
) -> LossTerms:
    """-log p(target) - alpha * sum of log(1 - p(candidate)), for any candidates.

    Args:
        logits: [..., vocabulary]; log-probabilities serve as well.
        targets: [...], with `NO_TOKEN` where there is no likelihood term. None: nowhere.
        candidates: [..., width], distinct at each position and filled up with `NO_TOKEN`.
        label_smoothing: as in fairseq, the share of the target spread over the *other* tokens.
    """
    rows = _flatten(logits, targets, candidates)
    weights = Weights(alpha, label_smoothing)
    return LossTerms(*_FromLogits.apply(*rows, weights, torch.is_grad_enabled()))


def linear_unlikelihood_loss(
    features: Tensor,
    weight: Tensor,
    targets: Tensor | None,
    candidates: Tensor | None,
    *,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    triton: bool = False,
) -> LossTerms:
    """`unlikelihood_loss` of `features @ weight.T`, in chunks: the logits never exist whole.

    Args:
        features: [..., width]
        weight: [vocabulary, width]
        triton: use the Triton kernels, for a GPU. They have run only in Triton's interpreter.
    """
    rows = _flatten(features, targets, candidates)
    weights = Weights(alpha, label_smoothing)
    passes = TorchPasses
    if triton:
        passes = require("fairseq_ext.ops.triton_passes", "triton").TritonPasses
    return LossTerms(*_FromFeatures.apply(weight, *rows, weights, torch.is_grad_enabled(), passes))


def _flatten(
    values: Tensor, targets: Tensor | None, candidates: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Give one row to each position: [rows, values], [rows] and [rows, width >= 1]."""
    positions = values.shape[:-1]
    nothing = torch.full(positions, NO_TOKEN, device=values.device)
    targets = nothing if targets is None else targets
    if candidates is None or candidates.size(-1) == 0:
        candidates = nothing[..., None]
    if targets.shape != positions or candidates.shape[:-1] != positions:
        raise ValueError(
            f"scores {list(values.shape)}, targets {list(targets.shape)} and candidates "
            f"{list(candidates.shape)} must cover the same positions"
        )
    return (
        values.reshape(-1, values.size(-1)),
        targets.reshape(-1),
        candidates.reshape(-1, candidates.size(-1)),
    )


def _used_columns(candidates: Tensor) -> Tensor:
    """[rows, width] -> [rows, 1 to width]. A GPU keeps all, so as not to wait for the count."""
    if not candidates.is_cpu:
        return candidates
    used = candidates.amax(dim=0) >= 0
    used[0] = True
    return candidates[:, used]


def _outputs(ctx: Any, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Copies, not views, since fairseq multiplies the loss of a dummy batch in place.
    loss, nll, penalty = (value.clone() for value in sums)
    ctx.mark_non_differentiable(nll, penalty)
    return loss, nll, penalty


class _FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, candidates: Tensor, weights: Weights, train: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradient = logits.to(at_least_single(logits.dtype), copy=True)
        sums = loss_in_place(gradient, targets, candidates, weights, train)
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
        weight: Tensor,
        features: Tensor,
        targets: Tensor,
        candidates: Tensor,
        weights: Weights,
        train: bool,
        passes: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        device = features.device.type
        narrow = weight.dtype
        if torch.is_autocast_enabled(device):
            narrow = torch.get_autocast_dtype(device)
        wide = at_least_single(narrow)
        weight, features = weight.to(narrow), features.to(narrow)
        sums = features.new_zeros(3, dtype=wide)
        if train:
            weight_gradient = weight.new_zeros(weight.shape, dtype=wide)
            if transposed := prefers_onednn(weight):  # It would otherwise copy each chunk.
                weight_gradient = weight_gradient.view(weight.T.shape).T
            feature_gradient = torch.empty_like(features, dtype=wide)
            ctx.save_for_backward(weight_gradient, feature_gradient)

        # A chunk of logits about as large as the weight keeps the matrix products efficient.
        step = max(_MIN_CHUNK_ROWS, weight.size(1))
        products = None
        for start in range(0, len(features), step):
            rows = slice(start, start + step)
            products = linear(features[rows], weight, products)  # [rows, vocabulary]
            logits = products.to(wide) if passes is TorchPasses else products
            listed = _used_columns(candidates[rows])
            sums += loss_in_place(logits, targets[rows], listed, weights, train, passes)
            if train:
                if logits is not products:
                    products.copy_(logits)
                if transposed:
                    weight_gradient.T.add_(linear(features[rows].T, products.T))
                elif narrow == wide:
                    weight_gradient.addmm_(products.T, features[rows])
                else:
                    weight_gradient += products.T @ features[rows]
                feature_gradient[rows] = linear(products, weight.T)
            del logits  # Else two chunks would be held at once.
            if prefers_onednn(weight):  # It cannot write into the old one.
                products = None
        return _outputs(ctx, sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        if not (scale.is_cpu and scale == 1):
            gradients = [gradient * scale for gradient in gradients]
        return *gradients, *[None] * 5
