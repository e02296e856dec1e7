"""`--nat-onnx`: a student's encoder, decoder and output layer as graphs for ONNX Runtime.

For one sentence, PyTorch spends half of the time between the matrix products; a graph does not.
As in `frozen.py`, padding stays out of those products.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.modules import gelu
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.models.decoder import Encoded
from fairseq_ext.models.onnx.graph import Graph
from fairseq_ext.models.rich_inputs import copy_places
from fairseq_ext.ops.fertility import copy_positions

_ACTIVATIONS = {F.relu: "Relu", gelu: "Gelu"}
_HIDDEN = -1e30


@torch.no_grad()
def compile_student(model: Any, int8: bool) -> Any:
    """Make the model decode through ONNX Runtime. Later changes to its weights have no effect."""
    weight = next(model.parameters())
    if not weight.is_cpu or weight.dtype != torch.float32:
        raise InputError("--nat-onnx decodes on a CPU; add --cpu, and leave out --fp16")
    if model.decoder.layers[0].activation_fn not in _ACTIVATIONS:
        raise InputError("--nat-onnx knows only the activations relu and gelu; decode without it")
    model.requires_grad_(False).eval()
    model.encode = _encoder(Graph(int8), model)
    model.decoder.forward = _decoder(Graph(int8), model.decoder)
    model.decoder.log_probs = _output_layer(Graph(int8), model.decoder)
    return model


class _Blocks:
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
        return g("Add", queries, g("Unsqueeze", g("Where", keys, 0.0, _HIDDEN), [1, 2]))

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
        g, activation = self._g, _ACTIVATIONS[layer.activation_fn]

        def body(x: str) -> str:
            return g.linear(g(activation, g.linear(x, layer.fc1)), layer.fc2)

        return self._residual(x, layer, layer.final_layer_norm, body)


def _encoder(g: Graph, model: Any) -> Callable[[Tensor], tuple[Encoded, Tensor]]:
    encoder = model.encoder
    x, real = g.input(torch.float32, 3), g.input(torch.bool, 2)
    blocks = _Blocks(g, real)
    x, mask = blocks.pack(x), blocks.mask(real)
    for layer in encoder.layers:
        x = blocks.feed_forward(blocks.attend(x, layer, "self_attn", mask), layer)
    x = blocks.unpack(g.norm(x, encoder.layer_norm))
    run = g.compile(x, g.linear(x, model.fertility_predictor, exact=True))

    def encode(src_tokens: Tensor) -> tuple[Encoded, Tensor]:
        inputs, embeddings = encoder.forward_embedding(src_tokens)
        real = src_tokens != encoder.padding_idx
        states, logits = run(inputs, real)
        return Encoded(states, embeddings, real), logits

    return encode


def _decoder(g: Graph, decoder: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    states, embeddings = (g.input(torch.float32, 3) for _ in range(2))
    source_real, rows = g.input(torch.bool, 2), g.input(torch.int64, 1)
    real, copied, places = g.input(torch.bool, 2), g.input(torch.int64, 2), g.input(torch.int64, 2)
    blocks, source = _Blocks(g, real), _Blocks(g, source_real)

    def packed(indices: str) -> str:
        return g("Reshape", blocks.pack(indices), [-1])

    def copies(values: str) -> str:
        return g("Gather", g("Flatten", values, axis=2), packed(copied))

    time = g("Range", 0, g("Gather", g("Shape", real), 1), 1)
    positions = g("Expand", time, g("Shape", real))  # [batch, target]
    x = copies(embeddings)
    if hasattr(decoder.project_in_dim, "weight"):
        x = g.linear(x, decoder.project_in_dim)
    if (rich := decoder.rich_inputs) is not None:
        x = g("Add", x, g.linear(copies(states), rich.state))
        x = g("Add", x, g("Gather", rich.place.weight, packed(places)))
        x = g("Add", x, g("Gather", decoder.positions, packed(positions)))

    self_mask = output_mask = blocks.mask(real)
    if not decoder.variant.no_self_mask:
        # Half as deep as padding, so a position that is alone still attends to itself.
        itself = g("Equal", g("Unsqueeze", time, [1]), time)
        self_mask = g("Add", output_mask, g("Where", itself, _HIDDEN / 2, 0.0))
    memory, memory_mask = source.pack(states), blocks.mask(g("Gather", source_real, rows))

    for layer in decoder.layers:
        x = blocks.attend(x, layer, "self_attn", self_mask)
        if layer.positional:
            q, k = (
                g("Gather", project(decoder.positions), positions)
                for project in (layer.positional_attn.q_proj, layer.positional_attn.k_proj)
            )
            x = blocks.attend(x, layer, "positional_attn", output_mask, q=q, k=k)
        k, v = (  # Once for a sentence, however many rows decode it.
            g("Gather", source.unpack(g.linear(memory, project)), rows)
            for project in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
        )
        x = blocks.attend(x, layer, "encoder_attn", memory_mask, k=k, v=v)
        x = blocks.feed_forward(x, layer)
    run = g.compile(blocks.unpack(g.norm(x, decoder.layer_norm)))

    def forward(
        encoded: Encoded, fertilities: Tensor, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        rows = torch.arange(len(fertilities)) if rows is None else rows
        copied, real = copy_positions(fertilities, int(fertilities.sum(dim=1).max()))
        places = copied if rich is None else copy_places(fertilities, copied)
        copied = copied + rows[:, None] * fertilities.size(1)  # Among all sentences' tokens.
        return run(*encoded, rows, real, copied, places)[0], real

    return forward


def _output_layer(g: Graph, decoder: Any) -> Callable[[Tensor], Tensor]:
    logits = g.linear(g.input(torch.float32, 2), decoder.output_projection)
    run = g.compile(g("LogSoftmax", logits))
    return lambda features: run(features)[0]
