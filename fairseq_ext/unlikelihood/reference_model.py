"""The KL term, which holds a model near the one that it started from."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext

from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.models.training import autoregressive, with_features
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.divergence import kl_divergence, linear_kl_divergence
from fairseq_ext.ops.selection import Selection
from fairseq_ext.training.modes import evaluating
from fairseq_ext.unlikelihood.rollout import Rollout


class ReferenceModel:
    """Being no module, it is never saved, wrapped or put in training mode."""

    def __init__(self, start: BaseFairseqModel | None) -> None:
        """Without a `start`, that is the model itself with its adapters switched off."""
        self._start = start
        self._round: Hashable = None
        self._kept: dict[Hashable, Tensor] = {}  # The features of this round's batches.

    def along(
        self, model: BaseFairseqModel, rollout: Rollout, real: Selection
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Run the starting model. The result gives the summed divergence at the `real` positions.

        It takes the model's [rollouts, time, width] features, and the [rollouts, time] tokens that
        are left out of both distributions, with `NO_TOKEN` for none.
        """
        start = self._start.to(next(model.parameters())) if self._start else model.unwrapped()
        reference = autoregressive(start)
        trained = autoregressive(model)
        their_weight = reference.plain_weight()
        weight = trained.plain_weight()
        whole, batch = rollout.reused or (None, None)
        if whole != self._round:
            self._round = whole
            self._kept = {}
        if (theirs := self._kept.get(batch)) is None:
            own = slice(-real.mask.size(1), None)
            with nullcontext() if self._start else start.as_imported(), evaluating(start):
                theirs = with_features(start, rollout.inputs, lambda x: real.rows(x[:, own]))
            if rollout.reused and their_weight is not None:  # Logits would be too large to keep.
                self._kept[batch] = theirs

        def divergence(features: Tensor, left_out: Tensor) -> Tensor:
            ours = real.rows(features)
            tokens = real.rows(left_out, NO_TOKEN)
            if their_weight is not None and weight is not None:
                return linear_kl_divergence((theirs, their_weight), ours, weight, tokens)
            each = kl_divergence(reference.logits(theirs), trained.logits(ours), tokens)
            return real.restore(each, 0).sum()

        return divergence
