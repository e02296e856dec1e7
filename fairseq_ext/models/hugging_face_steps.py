"""The steps with which a Hugging Face model decodes on its own cache."""

import inspect
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fairseq_ext.extras import require
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.models.blocks import BatchRecord, StateRecord, outputs_of, states_in
from fairseq_ext.models.protocol import Step, StepFactory
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.products import can_pack
from fairseq_ext.transformer.weight_sharing import PackedLinear

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_USUAL_CACHE_NAME = "past_key_values"
_CACHE_NAMES = ("cache", _USUAL_CACHE_NAME, "cache_params")


class CachedStep:
    """A `Step` on the network's own cache, for prompts that are padded on the left."""

    def __init__(
        self, network: "PreTrainedModel", positions: int, capacity: int, _sources: Tensor | None
    ) -> None:
        self._network = network
        self._last_position = positions - 1
        self._capacity = capacity
        self._parameters = inspect.signature(network.forward).parameters
        self._cache_name = _USUAL_CACHE_NAME
        for name in _CACHE_NAMES:
            if name in self._parameters:
                self._cache_name = name
                break
        self._cache: Any = None  # Each kind of model has its own class.

    @without_cudnn_attention()
    def __call__(self, tokens: Tensor) -> Tensor:
        real = tokens != NO_TOKEN
        is_first = self._cache is None
        new = slice(None) if is_first else slice(-1, None)
        options = {self._cache_name: self._cache}
        if "position_ids" in self._parameters:
            positions = real.cumsum(dim=1) - 1
            options["position_ids"] = positions[:, new].clamp(0, self._last_position)
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = 1
        output = self._network(
            input_ids=tokens[:, new].clamp(min=0),
            attention_mask=real.long(),
            use_cache=True,
            return_dict=True,
            **options,
        )
        self._cache = output[self._cache_name]
        if is_first:
            growing_cache = require("fairseq_ext.models._growing_cache", "hf")
            growing_cache.make_room(self._cache, self._capacity)
        return output.logits[:, -1].float()

    def select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)


class RecordedStep:
    """A `Step` that also records the output of one block."""

    def __init__(
        self,
        make_step: StepFactory,
        block: nn.Module,
        record: StateRecord,
        capacity: int,
        sources: Tensor | None,
    ) -> None:
        self._step: Step = make_step(capacity, sources)
        self._block = block
        self._record = record
        self._batch: BatchRecord | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        with outputs_of(self._block) as outputs:
            logits = self._step(tokens)
        new_tokens = tokens[:, -1:]
        if self._batch is None:
            self._batch = self._record.new_batch(len(tokens))
            new_tokens = tokens
        states = torch.cat([states_in(output).flatten(0, 1) for output in outputs])
        if len(states) == new_tokens.numel():  # The step has run on any padding too.
            states = states[new_tokens.flatten() != NO_TOKEN]
        self._batch.add(new_tokens, states)
        return logits

    def select(self, rows: Tensor) -> None:
        assert self._batch is not None
        self._step.select(rows)
        self._batch.select(rows)


def packed_stand_in(_name: str, module: Any) -> nn.Module | None:
    """Return a packed copy of a linear layer on a CPU, with its adapter merged in; else None."""
    has_adapter = _has_active_adapter(module)
    layer = module.get_base_layer() if has_adapter else module
    if type(layer) is not nn.Linear or not can_pack(layer.weight):
        return None
    change = module.get_delta_weight(*module.active_adapters) if has_adapter else None
    return PackedLinear(layer.weight, layer.bias, change)


def _has_active_adapter(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")  # If it was never imported, no module has an adapter.
    if peft is None or type(module) is not peft.tuners.lora.Linear:
        return False
    return not module.disable_adapters
