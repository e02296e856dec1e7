"""Running a Hugging Face model one token at a time, on prompts that are padded on the left."""

import inspect
import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fairseq_ext.extras import require
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import TOLERANCES, difference
from fairseq_ext.hf.decoder import CausalDecoder
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.products import suits_onednn
from fairseq_ext.transformer.weight_sharing import PackedLinear, share_weights

logger = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_has_cache: WeakKeyDictionary[CausalDecoder, bool] = WeakKeyDictionary()


class Step(Protocol):
    def __call__(self, tokens: Tensor) -> Tensor:
        """The next token's logits: [rows, time] -> [rows, vocabulary].

        The first call brings the prompts, and each later one the same rows, a token longer.
        """

    def select(self, rows: Tensor) -> None:
        """Go on with these rows."""


def steppers(decoder: CausalDecoder) -> Callable[[int], Step]:
    """From a number of positions to a `Step` for one batch, while the weights stay as they are.

    The caller turns gradients and dropout off. A model gets a cache only if, at its first use, the
    cache gives the same logits as the plain path.
    """
    if decoder not in _has_cache:
        # Rounding is no fault of the cache, so the check takes the weights' full precision.
        with torch.autocast(next(decoder.parameters()).device.type, enabled=False):
            fault = _fault(decoder)
        _has_cache[decoder] = not fault
        if fault:
            logger.warning("this model decodes without a cache, which is slow (%s)", fault)
    return _cached(decoder) if _has_cache[decoder] else lambda _: PlainStep(decoder)


def _cached(decoder: CausalDecoder) -> Callable[[int], Step]:
    return partial(
        CachedStep, share_weights(decoder.network, _for_stepping), decoder.max_positions()
    )


class PlainStep:
    def __init__(self, decoder: CausalDecoder) -> None:
        self._decoder = decoder

    def __call__(self, tokens: Tensor) -> Tensor:
        # A row that has ended may grow past the model's positions before it is dropped.
        features, _ = self._decoder.extract_features(tokens[:, -self._decoder.max_positions() :])
        return self._decoder.output_layer(features[:, -1]).float()

    def select(self, rows: Tensor) -> None:
        pass


class CachedStep:
    def __init__(self, network: Any, positions: int, capacity: int) -> None:
        self._network, self._last, self._capacity = network, positions - 1, capacity
        self._takes = inspect.signature(network.forward).parameters
        self._name = next((name for name in _CACHE_NAMES if name in self._takes), _CACHE_NAMES[1])
        self._cache: Any = None

    @without_cudnn_attention()
    def __call__(self, tokens: Tensor) -> Tensor:
        real, is_first = tokens != NO_TOKEN, self._cache is None
        new = slice(0 if is_first else -1, None)
        wishes = {
            "position_ids": (real.cumsum(dim=1) - 1)[:, new].clamp(0, self._last),
            "logits_to_keep": 1,
        }
        output = self._network(
            input_ids=tokens[:, new].clamp(min=0),
            attention_mask=real.long(),
            use_cache=True,
            return_dict=True,
            **{self._name: self._cache},
            **{name: value for name, value in wishes.items() if name in self._takes},
        )
        self._cache = output[self._name]
        if is_first:
            require("fairseq_ext.hf.growing_cache", "hf").make_room(self._cache, self._capacity)
        return output.logits[:, -1].float()

    def select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)


def _for_stepping(_: str, module: Any) -> nn.Module | None:
    """On a CPU, pack each linear layer, with its adapter merged in."""
    peft = sys.modules.get("peft")
    adapted = peft and type(module) is peft.tuners.lora.Linear and not module.disable_adapters
    layer = module.get_base_layer() if adapted else module
    if type(layer) is not nn.Linear or not suits_onednn(layer.weight):
        return None
    change = module.get_delta_weight(*module.active_adapters) if adapted else None
    return PackedLinear(layer.weight, layer.bias, change)


def _fault(decoder: CausalDecoder) -> str | None:
    """Try padding, several steps and the dropping of a row.

    The tokens are from the middle of the vocabulary. Its ends hold special tokens that training
    hardly saw, on which a model can magnify rounding a hundredfold.
    """
    cached, plain, weight = _cached(decoder), PlainStep(decoder), next(decoder.parameters())
    words = decoder.network.get_input_embeddings().weight.size(0)
    tokens = (torch.arange(18, device=weight.device).view(3, 6) % 7 + words // 2) % words
    tokens[1, :2] = NO_TOKEN
    try:
        step, rows = cached(6), torch.tensor([1, 2], device=weight.device)
        found = [step(tokens[:, :4])[rows]]
        step.select(rows)
        found += [step(tokens[rows, :size]) for size in (5, 6)]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Some models have no cache, or one of their own kind.
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    wanted = torch.cat([plain(tokens[rows, :size]) for size in (4, 5, 6)])
    gap = difference(*(x - x.mean(dim=1, keepdim=True) for x in (torch.cat(found), wanted)))
    return f"off by {gap:.2g}" if gap > TOLERANCES.get(weight.dtype, 1e-6) else None
