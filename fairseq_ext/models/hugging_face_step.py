"""Running a Hugging Face model one token at a time, on prompts that are padded on the left."""

import inspect
import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fairseq_ext.extras import require
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.products import suits_onednn
from fairseq_ext.transformer.weight_sharing import PackedLinear

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class CachedStep:
    def __init__(
        self, network: "PreTrainedModel", positions: int, capacity: int, _: Tensor | None
    ) -> None:
        self._network = network
        self._last = positions - 1
        self._capacity = capacity
        self._takes = inspect.signature(network.forward).parameters
        self._name = next((name for name in _CACHE_NAMES if name in self._takes), _CACHE_NAMES[1])
        self._cache: Any = None

    @without_cudnn_attention()
    def __call__(self, tokens: Tensor) -> Tensor:
        real = tokens != NO_TOKEN
        is_first = self._cache is None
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
            growing = require("fairseq_ext.models._growing_cache", "hf")
            growing.make_room(self._cache, self._capacity)
        return output.logits[:, -1].float()

    def select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)


def for_stepping(_: str, module: Any) -> nn.Module | None:
    """On a CPU, pack each linear layer, with its adapter merged in."""
    peft = sys.modules.get("peft")
    adapted = peft and type(module) is peft.tuners.lora.Linear and not module.disable_adapters
    layer = module.get_base_layer() if adapted else module
    if type(layer) is not nn.Linear or not suits_onednn(layer.weight):
        return None
    change = module.get_delta_weight(*module.active_adapters) if adapted else None
    return PackedLinear(layer.weight, layer.bias, change)
