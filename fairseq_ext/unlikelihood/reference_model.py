"""The KL term, which holds a model near the one that it started from."""

import math
from collections.abc import Callable, Hashable
from contextlib import nullcontext

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.models.training import as_autoregressive, run_to_features
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.divergence import Unprojected, kl_divergence, linear_kl_divergence
from fairseq_ext.ops.selection import Selection
from fairseq_ext.training.modes import evaluating
from fairseq_ext.unlikelihood.rollout import Rollout


class ReferenceModel:
    """The model that training started from.

    Being no module, it is never saved, wrapped or put in training mode. Without a `start`, it is
    the trained model itself with its adapters switched off.
    """

    def __init__(self, start: BaseFairseqModel | None) -> None:
        self._start = start
        self._round: Hashable = None
        self._round_features: dict[Hashable, Tensor] = {}  # For each batch of that round.

    def divergence_along(
        self, model: BaseFairseqModel, rollout: Rollout, real: Selection, share: float = 1
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Run the starting model on a rollout, and return a function for the divergence from it.

        That function takes the trained model's [rollouts, time, width] features, and the
        [rollouts, time] tokens that are left out of both distributions, with `NO_TOKEN` for none.
        It estimates the sum over the `real` positions from a random `share` of them.
        """
        if self._start is None:
            start = model.unwrapped()
        else:
            start = self._start.to(next(model.parameters()))
        reference = as_autoregressive(start)
        trained = as_autoregressive(model)
        reference_weight = reference.plain_weight()
        weight = trained.plain_weight()
        can_keep = reference_weight is not None  # Else its features are logits, and too large.
        reference_features = self._features(start, rollout, real, can_keep)

        def divergence(features: Tensor, left_out: Tensor) -> Tensor:
            sample, factor = _sample_rows(reference_features, share)
            theirs = reference_features[sample]
            ours = real.rows(features)[sample]
            left_out = real.rows(left_out, NO_TOKEN)[sample]
            if reference_weight is not None and weight is not None:
                unprojected = Unprojected(theirs, reference_weight)
                return factor * linear_kl_divergence(unprojected, ours, weight, left_out)
            each_row = kl_divergence(reference.logits(theirs), trained.logits(ours), left_out)
            is_real = real.rows(real.mask, fill=False)[sample]  # A GPU keeps the other rows too.
            return factor * each_row.where(is_real, 0).sum()

        return divergence

    def _features(
        self, start: BaseFairseqModel, rollout: Rollout, real: Selection, can_keep: bool
    ) -> Tensor:
        """Return the starting model's [rows, any] features, computed once for a reused rollout."""
        reuse = rollout.reuse
        if reuse is None or not can_keep:
            return self._compute_features(start, rollout, real)
        if reuse.round != self._round:
            self._round = reuse.round
            self._round_features = {}
        if reuse.batch not in self._round_features:
            self._round_features[reuse.batch] = self._compute_features(start, rollout, real)
        return self._round_features[reuse.batch]

    def _compute_features(
        self, start: BaseFairseqModel, rollout: Rollout, real: Selection
    ) -> Tensor:
        length = rollout.tokens.size(1)
        without_adapters = start.as_imported() if self._start is None else nullcontext()
        with without_adapters, evaluating(start):
            return run_to_features(
                start, rollout.inputs, lambda features: real.rows(features[:, -length:])
            )


def _sample_rows(rows: Tensor, share: float) -> tuple[Tensor | slice, float]:
    """Draw an index into [rows, any], and the factor that makes its sum estimate the whole."""
    if share == 1:
        return slice(None), 1.0
    count = math.ceil(share * len(rows))
    sample = torch.randperm(len(rows), device=rows.device)[:count]
    return sample, len(rows) / count
