"""Attention and feed-forward blocks as nodes. Padding stays out of their matrix products."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from fairseq.modules import gelu

from fairseq_ext.models.onnx.graph import Graph

ACTIVATIONS = {F.relu: "Relu", gelu: "Gelu"}
HIDDEN = -1e30


class Blocks:
    """The residual blocks of a batch whose real positions are packed as [tokens, width]."""

    def __init__(self, g: Graph, real: str) -> None:
        """`real` is [batch, time]."""
        self._g, self._real = g, real
        flat = g("Reshape", real, [-1])
        self._taken = g("Reshape", g("NonZero", flat), [-1])
        counts = g("CumSum", g("Where", flat, 1, 0), 0)
        self._places = g("Reshape", g("Max", g("Sub", counts, 1), 0), g("Shape", real))

    def pack(self, x: str) -> str:
        """[batch, time, ...] -> [tokens, the rest]"""
        return self._g("Gather", self._g("Flatten", x, axis=2), self._taken)

    def unpack(self, x: str) -> str:
        """[tokens, width] -> [batch, time, width]. Padding gets a neighbour's values."""
        return self._g("Gather", x, self._places)

    def mask(self, keys: str) -> str:
        """From [batch, keys] booleans, what is added to the scores: [batch, 1, time, keys]."""
        g = self._g
        queries = g("Unsqueeze", g("Where", self._real, 0.0, 0.0), [1, 3])
        return g("Add", queries, g("Unsqueeze", g("Where", keys, 0.0, HIDDEN), [1, 2]))

    def _residual(self, x: str, layer: Any, norm: Any, body: Callable[[str], str]) -> str:
        g = self._g
        if layer.normalize_before:
            return g("Add", x, body(g.norm(x, norm)))
        return g.norm(g("Add", x, body(x)), norm)

    def attend(self, x: str, layer: Any, name: str, mask: str, **given: str) -> str:
        """`given` has those of `q`, `k` and `v` that do not come from `x`: [batch, time, width]."""
        g, attention = self._g, getattr(layer, name)
        own = [part for part in "qkv" if part not in given]

        def body(x: str) -> str:
            joined = g.linear(x, *(getattr(attention, f"{part}_proj") for part in own))
            split = (
                [joined] if len(own) == 1 else g.several(3, "Split", joined, axis=1, num_outputs=3)
            )
            parts = given | dict(zip(own, map(self.unpack, split), strict=True))
            inputs = *(parts[part] for part in "qkv"), "", "", mask
            mixed = g("MultiHeadAttention", *inputs, num_heads=attention.num_heads)
            return g.linear(self.pack(mixed), attention.out_proj)

        return self._residual(x, layer, getattr(layer, f"{name}_layer_norm"), body)

    def feed_forward(self, x: str, layer: Any) -> str:
        g, activation = self._g, ACTIVATIONS[layer.activation_fn]

        def body(x: str) -> str:
            return g.linear(g(activation, g.linear(x, layer.fc1)), layer.fc2)

        return self._residual(x, layer, layer.final_layer_norm, body)
