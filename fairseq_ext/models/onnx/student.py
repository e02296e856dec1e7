"""`--nat-onnx`: a student's encoder, decoder and output layer as graphs for ONNX Runtime.

For one sentence, PyTorch spends half of the time between the matrix products; a graph does not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.models.decoder import Encoded
from fairseq_ext.models.onnx import stacks
from fairseq_ext.models.onnx.blocks import ACTIVATIONS
from fairseq_ext.models.onnx.fertility import Copies
from fairseq_ext.models.onnx.graph import Graph


@torch.no_grad()
def compile_student(model: Any, int8: bool) -> Any:
    """Make the model decode through ONNX Runtime. Its weights must not change afterwards."""
    weight = next(model.parameters())
    if not weight.is_cpu or weight.dtype != torch.float32:
        raise InputError("--nat-onnx decodes on a CPU; add --cpu, and leave out --fp16")
    if model.decoder.layers[0].activation_fn not in ACTIVATIONS:
        raise InputError("--nat-onnx knows only the activations relu and gelu; decode without it")
    model.requires_grad_(False).eval()
    model.encode = _encoder(Graph(int8), model)
    model.decoder.forward = _decoder(Graph(int8), model.decoder)
    model.decoder.log_probs = _output_layer(Graph(int8), model.decoder)
    return model


def _encoder(g: Graph, model: Any) -> Callable[[Tensor], tuple[Encoded, Tensor]]:
    run = g.compile(*stacks.encode(g, model, g.input(torch.int64, 2)))

    def encode(src_tokens: Tensor) -> tuple[Encoded, Tensor]:
        *encoded, logits = run(src_tokens)
        return Encoded(*encoded), logits

    return encode


def _decoder(g: Graph, decoder: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    encoded = [g.input(torch.float32, 3), g.input(torch.float32, 3), g.input(torch.bool, 2)]
    copies, rows = Copies(g, g.input(torch.int64, 2)), g.input(torch.int64, 1)
    run = g.compile(stacks.decode(g, decoder, encoded, copies, rows), copies.real)

    def forward(
        encoded: Encoded, fertilities: Tensor, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        rows = torch.arange(len(fertilities)) if rows is None else rows
        features, real = run(*encoded, fertilities.cumsum(dim=1), rows)
        return features, real

    return forward


def _output_layer(g: Graph, decoder: Any) -> Callable[[Tensor], Tensor]:
    logits = g.linear(g.input(torch.float32, 2), decoder.output_projection)
    run = g.compile(g("LogSoftmax", logits))
    return lambda features: run(features)[0]
