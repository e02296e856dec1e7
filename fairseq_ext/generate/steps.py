"""The step of decoding: on the model's KV cache if that has proved right, and else without."""

import logging
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fairseq_ext.gpu.guard import TOLERANCES, difference
from fairseq_ext.models.protocol import Autoregressive, Steps

logger = logging.getLogger(__name__)

_has_cache: WeakKeyDictionary[nn.Module, dict[torch.device, bool]] = WeakKeyDictionary()


def steps_of(model: Autoregressive, translates: bool) -> Steps:
    """The cache is tried at the first use on each device, with gradients and dropout off."""
    device = next(model.module.parameters()).device
    found = _has_cache.setdefault(model.module, {})
    if device not in found:
        # Rounding is no fault of the cache, so the check takes the weights' full precision.
        with torch.autocast(device.type, enabled=False):
            fault = _fault(model, translates)
        found[device] = not fault
        if fault:
            logger.warning("this model decodes without a cache, which is slow (%s)", fault)
    return model.cached_steps() if found[device] else partial(_PlainStep, model)


class _PlainStep:
    def __init__(self, model: Autoregressive, _: int, sources: Tensor | None) -> None:
        self._model = model
        self._memory = model.encode(sources)

    def __call__(self, tokens: Tensor) -> Tensor:
        # A row that has ended may grow past the model's positions before it is dropped.
        features = self._model.features(tokens[:, 1 - self._model.max_length :], self._memory)
        return self._model.logits(features[:, -1]).float()

    def select(self, rows: Tensor) -> None:
        self._memory = self._memory and self._memory.select(rows)


def _fault(model: Autoregressive, translates: bool) -> str | None:
    """Try padding, several steps and the dropping of a row.

    The tokens are from the middle of the vocabulary. Its ends hold special tokens that training
    hardly saw, on which a model can magnify rounding a hundredfold.
    """
    weight = next(model.module.parameters())
    words = model.vocabulary_size
    tokens = (torch.arange(18, device=weight.device).view(3, 6) % 7 + words // 2) % words
    sources = tokens[:, :3] % 4 if translates else None  # Every dictionary has these, and padding.
    if model.takes_left_padding:
        tokens[1, :2] = model.pad
    rows = torch.tensor([1, 2], device=weight.device)

    def centred(steps: Steps) -> Tensor:
        step = steps(6, sources)
        first = step(tokens[:, :4])[rows]
        step.select(rows)
        found = torch.cat([first, *(step(tokens[rows, :size]) for size in (5, 6))])
        return found - found.mean(dim=1, keepdim=True)

    try:
        found = centred(model.cached_steps())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Some models have no cache, or one of their own kind.
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    gap = difference(found, centred(partial(_PlainStep, model)))
    return f"off by {gap:.2g}" if gap > TOLERANCES.get(weight.dtype, 1e-6) else None
