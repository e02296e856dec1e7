"""A Hugging Face causal language model as an `Autoregressive` model and a fairseq decoder."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.models import FairseqDecoder
from torch import Tensor, nn

from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.models.hugging_face_step import CachedStep, for_stepping
from fairseq_ext.models.protocol import Steps
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.padding import right_padded
from fairseq_ext.runtime.batching import by_length
from fairseq_ext.transformer.direct import Memory
from fairseq_ext.transformer.weight_sharing import share_weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_PASS_TOKENS = 200  # On a CPU, one more pass through the model costs about as much as so many.


def max_positions(config: "PreTrainedConfig") -> int:
    """The most tokens of a prompt and its answer."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31 - 1


class HuggingFaceModel(FairseqDecoder):
    """Tokens are the model's own ids, and `NO_TOKEN` pads them on either side or on both.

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
        """[batch, time] -> [batch, time, vocabulary or width], with any values at the padding."""
        features = self.features(tokens)
        return features if features_only else self.logits(features), None

    def encode(self, sources: Tensor | None) -> None:
        return None

    def features(self, tokens: Tensor, memory: Memory | None = None) -> Tensor:
        # With all padding on the right, no causal model needs a mask or positions.
        real = tokens != NO_TOKEN
        text = tokens.gather(1, right_padded(~real)).clamp(min=0)
        sizes = real.sum(dim=1).tolist()
        places = (real.cumsum(dim=1) - 1).clamp(min=0)
        if not tokens.is_cpu:
            return self._features(text[:, : max(sizes)], places)
        groups = list(by_length(sizes, tokens.numel(), _PASS_TOKENS))  # A CPU pays for padding.
        parts = [self._features(text[rows, : max(size, 1)], places[rows]) for rows, size in groups]
        return torch.cat(parts)[np.concatenate([rows for rows, _ in groups]).argsort()]

    def _features(self, text: Tensor, places: Tensor) -> Tensor:
        """Those of [batch, length] text at its [batch, time] places."""
        if self._is_linear:
            found: list[Tensor] = []

            def keep(features: Tensor) -> Tensor:
                found.append(features)
                return features[:, :0]

            _run(self.network, text, keep)
            features = found[0]
        else:
            features = _run(self.network, text)
        return features[torch.arange(len(text), device=text.device)[:, None], places]

    def logits(self, features: Tensor) -> Tensor:
        weight = self.plain_weight()
        return features if weight is None else F.linear(features, weight)

    def cached_steps(self) -> Steps:
        return partial(CachedStep, share_weights(self.network, for_stepping), self.max_length)

    def max_positions(self) -> int:
        return self.max_length

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """As in `transformers`, half precision leaves buffers such as rotary frequencies alone."""
        kept = [
            (module, name, buffer)
            for module in self.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.dtype == torch.float32
        ]
        super()._apply(fn, *args, **kwargs)
        for module, name, buffer in kept:
            if (moved := getattr(module, name)).element_size() < buffer.element_size():
                setattr(module, name, buffer.to(moved.device))
        return self


@without_cudnn_attention()
def _run(
    network: "PreTrainedModel", tokens: Tensor, change: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The logits of [batch, time] tokens, with `change` applied to the output layer's input."""
    if change is None:
        return network(input_ids=tokens, use_cache=False, return_dict=True).logits
    head = network.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: change(inputs[0])):
        return _run(network, tokens)


@torch.no_grad()
def _has_linear_output(network: "PreTrainedModel") -> bool:
    """Give the output layer features so large that a cap would show, and see what comes out."""
    head = network.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    probe = 1000 * torch.arange(2 * head.in_features).sin().view(1, 2, -1).to(head.weight)
    logits = _run(network, torch.ones(1, 2, dtype=torch.long, device=probe.device), lambda _: probe)
    expected = F.linear(probe, head.weight)
    return logits.shape == expected.shape and torch.equal(logits, expected)
