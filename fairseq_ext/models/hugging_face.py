"""A Hugging Face causal language model as an `Autoregressive` model and a fairseq decoder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.models import FairseqDecoder
from torch import Tensor, nn

from fairseq_ext.extras import require
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import TOLERANCES, relative_difference
from fairseq_ext.models.blocks import (
    LowerBlocks,
    StateRecord,
    checkpoint_blocks,
    find_blocks,
    outputs_of,
    skip_lower_blocks,
    states_in,
    with_stand_ins,
)
from fairseq_ext.models.hugging_face_steps import CachedStep, RecordedStep, packed_stand_in
from fairseq_ext.models.protocol import StepFactory
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.padding import padding_last_order
from fairseq_ext.ops.products import can_pack
from fairseq_ext.runtime.batching import by_length
from fairseq_ext.training.modes import in_mode
from fairseq_ext.transformer.direct import Memory
from fairseq_ext.transformer.weight_sharing import share_weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_PASS_TOKENS = 200  # On a CPU, one more pass through the model costs about as much as so many.
_CPU_PASS_LIMIT = 1024  # Tokens. The states of more would not stay in a CPU's cache.
_NO_LIMIT = 2**31 - 1
_PROBE_HEIGHT = 1000  # Features so large that a cap on the logits would show.
_PLAIN_ATTENTION = ("llama", "mistral", "qwen3")
"""In these models nothing but softmax attention joins tokens, and its scores suit bfloat16."""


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
        self.blocks = find_blocks(network)
        self.checkpoints_activations = False
        self._lower: LowerBlocks | None = None
        self._record: StateRecord | None = None

    @property
    def module(self) -> nn.Module:
        return self

    def plain_weight(self) -> Tensor | None:
        return self.network.get_output_embeddings().weight if self._is_linear else None

    def forward(
        self, tokens: Tensor, features_only: bool = False, lower_states: Tensor | None = None
    ) -> tuple[Tensor, None]:
        """Return the logits or features of [batch, time] tokens, with any values at the padding.

        `lower_states` is [batch, longest row, width], as `recording_states` finds them, and is
        padded on the right alone. With it, the lower blocks do not run.
        """
        features = self.features(tokens, lower_states=lower_states)
        if features_only:
            return features, None
        return self.logits(features), None

    def encode(self, sources: Tensor | None) -> None:
        return None

    def features(
        self, tokens: Tensor, memory: Memory | None = None, lower_states: Tensor | None = None
    ) -> Tensor:
        # With all padding on the right, no causal model needs a mask or positions.
        real = tokens != NO_TOKEN
        text = tokens.gather(1, padding_last_order(~real)).clamp(min=0)
        lengths = real.sum(dim=1).tolist()
        places = (real.cumsum(dim=1) - 1).clamp(min=0)  # Where in `text` each token now is.

        def features_of(rows: Any, length: int) -> Tensor:
            states = None if lower_states is None else lower_states[rows, :length]
            features = self._run_network(text[rows, :length], states)
            row_numbers = torch.arange(len(features), device=text.device)[:, None]
            return features[row_numbers, places[rows]]

        if not tokens.is_cpu:
            return features_of(slice(None), max(lengths))

        # A CPU pays for padding, so rows of like length go together.
        groups = []
        group_features = []
        for rows, longest in by_length(lengths, _CPU_PASS_LIMIT, _PASS_TOKENS):
            groups.append(rows)
            group_features.append(features_of(rows, max(longest, 1)))
        original_order = np.concatenate(groups).argsort()
        return torch.cat(group_features)[original_order]

    def _run_network(self, text: Tensor, lower_states: Tensor | None = None) -> Tensor:
        """Return the [batch, length, any] features of [batch, length] text without padding."""
        stand_ins: dict[nn.Module, nn.Module] = {}
        if self.checkpoints_activations and torch.is_grad_enabled():
            stand_ins |= checkpoint_blocks(self.blocks)
        if lower_states is not None and self._lower:
            stand_ins |= skip_lower_blocks(self._lower, lower_states)
        network = with_stand_ins(self.network, self.blocks, stand_ins)
        if self._is_linear:
            return _output_layer_input(network, text)
        return _network_logits(network, text)

    def reuse_lower_blocks(self, count: int) -> None:
        """Let passes skip so many blocks, if nothing trains up to there, and that changes nothing.

        It is tried on a short text, since some models share keys or positions between blocks.
        """
        self._lower = None
        blocks = self.blocks[:count]
        if not blocks:
            return
        with in_mode(self, training=False), torch.inference_mode(mode=False), torch.enable_grad():
            text = torch.tensor([[3, 4, 5]])
            with outputs_of(blocks[-1]) as outputs:
                expected = self._run_network(text).detach()
            if len(outputs) != 1:  # The model has no use for that block, or several.
                return
            states = states_in(outputs[0])
            if states.requires_grad:  # A layer below the blocks has an adapter.
                return
            output_length = None if isinstance(outputs[0], Tensor) else len(outputs[0])
            self._lower = LowerBlocks(blocks, output_length)
            try:
                found = self._run_network(text, states).detach()
                can_skip = relative_difference(found, expected) <= TOLERANCES[torch.float32]
            except Exception:  # Each model misses another thing.
                can_skip = False
        if not can_skip:
            self._lower = None

    @contextmanager
    def recording_states(self) -> Iterator[StateRecord]:
        """Record the lower blocks' output for all that is decoded, if passes can skip them."""
        self._record = StateRecord()
        try:
            yield self._record
        finally:
            self._record = None

    def logits(self, features: Tensor) -> Tensor:
        weight = self.plain_weight()
        return features if weight is None else F.linear(features, weight)

    @property
    def decodes_unpadded(self) -> bool:
        """Whether its steps spend nothing on padding, so that any prompts may share a batch."""
        config = self.network.config
        has_window = getattr(config, "sliding_window", None) is not None
        is_plain = config.model_type in _PLAIN_ATTENTION and not has_window
        return is_plain and can_pack(self.network.get_input_embeddings().weight)

    def cached_steps(self) -> StepFactory:
        packed_network = share_weights(self.network, packed_stand_in)
        make_step: StepFactory = partial(CachedStep, packed_network, self.max_length)
        if self.decodes_unpadded:
            unpadded = require("fairseq_ext.models._unpadded_step", "hf")
            unpadded.use_unpadded_attention(packed_network)
            make_step = partial(unpadded.UnpaddedStep, packed_network)
        if self._record is None or self._lower is None:
            return make_step
        last_lower_block = find_blocks(packed_network)[len(self._lower.blocks) - 1]
        return partial(RecordedStep, make_step, last_lower_block, self._record)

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
