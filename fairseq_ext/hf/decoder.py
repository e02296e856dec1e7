"""A Hugging Face causal language model behind the interface of a fairseq decoder."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models import FairseqDecoder
from torch import Tensor, nn

from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.hf.pretrained import max_positions
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.padding import right_padded

_PASS_TOKENS = (
    200  # On a CPU, one more pass through the model costs about as much as so many tokens.
)


class CausalDecoder(FairseqDecoder):
    """Tokens are the model's own ids, and `NO_TOKEN` pads them on either side or on both.

    Where the logits are a plain product with one matrix, the features are that product's input.
    Where they are scaled, capped or biased, the logits themselves serve as features.
    """

    padding_idx = NO_TOKEN

    def __init__(self, network: Any) -> None:
        super().__init__(None)
        self.network = network
        self._is_linear = _has_linear_output(network)

    def plain_weight(self) -> Tensor | None:
        """[vocabulary, width]"""
        return self.network.get_output_embeddings().weight if self._is_linear else None

    def forward(self, tokens: Tensor, features_only: bool = False) -> tuple[Tensor, None]:
        """[batch, time] -> [batch, time, vocabulary or width], with any values at the padding."""
        features, _ = self.extract_features(tokens)
        return features if features_only else self.output_layer(features), None

    def extract_features(self, tokens: Tensor, _: None = None) -> tuple[Tensor, None]:
        # With all padding on the right, no causal model needs a mask or positions.
        real = tokens != NO_TOKEN
        text, sizes = tokens.gather(1, right_padded(~real)).clamp(min=0), real.sum(dim=1).tolist()
        places = (real.cumsum(dim=1) - 1).clamp(min=0)
        if not tokens.is_cpu:
            return self._features(text[:, : max(sizes)], places), None
        groups = _like_lengths(sizes)
        parts = [
            self._features(text[rows, : max(sizes[rows[0]], 1)], places[rows]) for rows in groups
        ]
        order = torch.tensor([row for rows in groups for row in rows]).argsort()
        return torch.cat(parts)[order], None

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

    def output_layer(self, features: Tensor) -> Tensor:
        weight = self.plain_weight()
        return features if weight is None else F.linear(features, weight)

    def max_positions(self) -> int:
        return max_positions(self.network.config)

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


def _like_lengths(sizes: list[int]) -> list[list[int]]:
    """Groups of rows, the longest first. Answers differ in length, and a CPU pays for padding."""
    groups: list[list[int]] = []
    padding = 0
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        padding += sizes[groups[-1][0]] - sizes[row] if groups else 0
        if not groups or padding > _PASS_TOKENS:
            groups.append([])
            padding = 0
        groups[-1].append(row)
    return groups


@without_cudnn_attention()
def _run(network: Any, tokens: Tensor, change: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """The logits of [batch, time] tokens, with `change` applied to the output layer's input."""
    if change is None:
        return network(input_ids=tokens, use_cache=False, return_dict=True).logits
    head = network.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: change(inputs[0])):
        return _run(network, tokens)


@torch.no_grad()
def _has_linear_output(network: Any) -> bool:
    """Give the output layer features so large that a cap would show, and see what comes out."""
    head = network.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    probe = 1000 * torch.arange(2 * head.in_features).sin().view(1, 2, -1).to(head.weight)
    logits = _run(network, torch.ones(1, 2, dtype=torch.long, device=probe.device), lambda _: probe)
    expected = F.linear(probe, head.weight)
    return logits.shape == expected.shape and torch.equal(logits, expected)
