"""A Hugging Face causal language model as an `Autoregressive` model and a fairseq decoder."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.models import FairseqDecoder
from torch import Tensor, nn

from fairseq_ext.extras import require
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.models.protocol import StepFactory
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.padding import padding_last_order
from fairseq_ext.ops.products import suits_onednn
from fairseq_ext.runtime.batching import by_length
from fairseq_ext.transformer.direct import Memory
from fairseq_ext.transformer.weight_sharing import PackedLinear, share_weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_PASS_TOKENS = 200  # On a CPU, one more pass through the model costs about as much as so many.
_NO_LIMIT = 2**31 - 1
_PROBE_HEIGHT = 1000  # Features so large that a cap on the logits would show.
_USUAL_CACHE_NAME = "past_key_values"
_CACHE_NAMES = ("cache", _USUAL_CACHE_NAME, "cache_params")


def max_positions(config: "PreTrainedConfig") -> int:
    """Return the most tokens of a prompt and its answer."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT


class HuggingFaceModel(FairseqDecoder):
    """A causal language model of `transformers`, called as it is.

    Tokens are the model's own ids, and `NO_TOKEN` pads them on either side or on both.

    Where the logits are a plain product with one matrix, the features are that product's input.
    Where they are scaled, capped or biased, the logits themselves serve as features.
    """

    pad = NO_TOKEN
    takes_left_padding = True

    def __init__(self, network: "PreTrainedModel") -> None:
        super().__init__(None)
        self.network = network
        self._is_linear = _has_linear_output(network)
        self.vocabulary_size: int = network.get_input_embeddings().weight.size(0)
        self.max_length = max_positions(network.config)

    @property
    def module(self) -> nn.Module:
        return self

    def plain_weight(self) -> Tensor | None:
        return self.network.get_output_embeddings().weight if self._is_linear else None

    def forward(self, tokens: Tensor, features_only: bool = False) -> tuple[Tensor, None]:
        """Return the logits or features of [batch, time] tokens, with any values at the padding."""
        features = self.features(tokens)
        if features_only:
            return features, None
        return self.logits(features), None

    def encode(self, sources: Tensor | None) -> None:
        return None

    def features(self, tokens: Tensor, memory: Memory | None = None) -> Tensor:
        # With all padding on the right, no causal model needs a mask or positions.
        real = tokens != NO_TOKEN
        text = tokens.gather(1, padding_last_order(~real)).clamp(min=0)
        lengths = real.sum(dim=1).tolist()
        places = (real.cumsum(dim=1) - 1).clamp(min=0)  # Where in `text` each token now is.
        if not tokens.is_cpu:
            return self._features_at(text[:, : max(lengths)], places)

        # A CPU pays for padding, so rows of like length go together.
        groups = []
        group_features = []
        for rows, longest in by_length(lengths, tokens.numel(), _PASS_TOKENS):
            groups.append(rows)
            group_features.append(self._features_at(text[rows, : max(longest, 1)], places[rows]))
        original_order = np.concatenate(groups).argsort()
        return torch.cat(group_features)[original_order]

    def _features_at(self, text: Tensor, places: Tensor) -> Tensor:
        """Run the network on [batch, length] text, and pick features at [batch, time] places."""
        if self._is_linear:
            features = _output_layer_input(self.network, text)
        else:
            features = _network_logits(self.network, text)
        rows = torch.arange(len(text), device=text.device)[:, None]
        return features[rows, places]

    def logits(self, features: Tensor) -> Tensor:
        weight = self.plain_weight()
        return features if weight is None else F.linear(features, weight)

    def cached_steps(self) -> StepFactory:
        packed_network = share_weights(self.network, _packed_stand_in)
        return partial(_CachedStep, packed_network, self.max_length)

    def max_positions(self) -> int:
        return self.max_length

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Convert or move the tensors, but never narrow a buffer that is in single precision.

        So as in `transformers`, half precision leaves rotary frequencies and the like alone.
        """
        single_buffers = []
        for module in self.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.dtype == torch.float32:
                    single_buffers.append((module, name, buffer))
        super()._apply(fn, *args, **kwargs)
        for module, name, original in single_buffers:
            converted = getattr(module, name)
            if converted.element_size() < original.element_size():
                setattr(module, name, original.to(converted.device))
        return self


@without_cudnn_attention()
def _network_logits(network: "PreTrainedModel", tokens: Tensor) -> Tensor:
    return network(input_ids=tokens, use_cache=False, return_dict=True).logits


def _output_layer_input(network: "PreTrainedModel", tokens: Tensor) -> Tensor:
    """Return the [batch, time, width] features of tokens, without computing their logits."""
    seen = []

    def take_features(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        features = inputs[0]
        seen.append(features)
        return features[:, :0]  # The output layer gets no position.

    with network.get_output_embeddings().register_forward_pre_hook(take_features):
        _network_logits(network, tokens)
    return seen[0]


@torch.no_grad()
def _has_linear_output(network: "PreTrainedModel") -> bool:
    """Whether the logits are a plain product. It gives the output layer a probe, to find out."""
    head = network.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    length = 2
    wave = torch.arange(length * head.in_features).sin().view(1, length, -1)
    probe = _PROBE_HEIGHT * wave.to(head.weight)
    tokens = torch.ones(1, length, dtype=torch.long, device=probe.device)
    with head.register_forward_pre_hook(lambda _module, _inputs: probe):
        logits = _network_logits(network, tokens)
    expected = F.linear(probe, head.weight)
    return logits.shape == expected.shape and torch.equal(logits, expected)


class _CachedStep:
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


def _packed_stand_in(_name: str, module: Any) -> nn.Module | None:
    """Return a packed copy of a linear layer on a CPU, with its adapter merged in; else None."""
    has_adapter = _has_active_adapter(module)
    layer = module.get_base_layer() if has_adapter else module
    if type(layer) is not nn.Linear or not suits_onednn(layer.weight):
        return None
    change = module.get_delta_weight(*module.active_adapters) if has_adapter else None
    return PackedLinear(layer.weight, layer.bias, change)


def _has_active_adapter(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")  # If it was never imported, no module has an adapter.
    if peft is None or type(module) is not peft.tuners.lora.Linear:
        return False
    return not module.disable_adapters
