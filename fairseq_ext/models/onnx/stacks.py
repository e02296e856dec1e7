"""A student's encoder and decoder as nodes."""

from typing import Any

import torch
import torch.nn.functional as F

from fairseq_ext.models.onnx.blocks import HIDDEN, Blocks
from fairseq_ext.models.onnx.fertility import Copies
from fairseq_ext.models.onnx.graph import Graph


def encode(g: Graph, model: Any, tokens: str) -> tuple[str, str, str, str]:
    """From [batch, source] tokens: the three fields of `Encoded`, and the fertility logits."""
    encoder = model.encoder
    real = g("Not", g("Equal", tokens, encoder.padding_idx))
    x = embeddings = g("Gather", encoder.embed_scale * encoder.embed_tokens.weight, tokens)
    if encoder.embed_positions is not None:
        longest = torch.full((1, encoder.max_positions()), encoder.dictionary.eos())
        positions = F.pad(encoder.embed_positions(longest)[0], (0, 0, 1, 0))  # They count from 1.
        x = g("Add", x, g("Gather", positions, g("CumSum", g("Where", real, 1, 0), 1)))
    blocks = Blocks(g, real)
    x, mask = g.norm(blocks.pack(x), encoder.layernorm_embedding), blocks.mask(real)
    if encoder.quant_noise is not None:
        x = g.linear(x, encoder.quant_noise)
    for layer in encoder.layers:
        x = blocks.feed_forward(blocks.attend(x, layer, "self_attn", mask), layer)
    x = blocks.unpack(g.norm(x, encoder.layer_norm))
    return x, embeddings, real, g.linear(x, model.fertility_predictor, exact=True)


def decode(
    g: Graph, decoder: Any, encoded: list[str], copies: Copies, rows: str | None = None
) -> str:
    """Features [batch, target, width]. `encoded` and `rows` are as for the decoder itself."""
    states, embeddings, source_real = encoded
    blocks, source = Blocks(g, copies.real), Blocks(g, source_real)

    def by_row(values: str) -> str:
        """[sentences, ...] -> [batch, ...]"""
        return g("Gather", values, rows) if rows else values

    def copied(values: str) -> str:
        indices = g("Unsqueeze", copies.source, [2])
        return blocks.pack(g("GatherND", by_row(values), indices, batch_dims=1))

    positions = g("Expand", copies.time, g("Shape", copies.real))  # [batch, target]
    x = copied(embeddings)
    if hasattr(decoder.project_in_dim, "weight"):
        x = g.linear(x, decoder.project_in_dim)
    if (rich := decoder.rich_inputs) is not None:
        x = g("Add", x, g.linear(copied(states), rich.state))
        x = g("Add", x, blocks.pack(g("Gather", rich.place.weight, copies.places())))
        x = g("Add", x, blocks.pack(g("Gather", decoder.positions, positions)))

    self_mask = output_mask = blocks.mask(copies.real)
    if not decoder.variant.no_self_mask:
        # Half as deep as padding, so a position that is alone still attends to itself.
        itself = g("Equal", g("Unsqueeze", copies.time, [1]), copies.time)
        self_mask = g("Add", output_mask, g("Where", itself, HIDDEN / 2, 0.0))
    memory, memory_mask = source.pack(states), blocks.mask(by_row(source_real))

    for layer in decoder.layers:
        x = blocks.attend(x, layer, "self_attn", self_mask)
        if layer.positional:
            q, k = (
                g("Gather", project(decoder.positions), positions)
                for project in (layer.positional_attn.q_proj, layer.positional_attn.k_proj)
            )
            x = blocks.attend(x, layer, "positional_attn", output_mask, q=q, k=k)
        k, v = (  # Once for a sentence, however many rows decode it.
            by_row(source.unpack(g.linear(memory, project)))
            for project in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
        )
        x = blocks.attend(x, layer, "encoder_attn", memory_mask, k=k, v=v)
        x = blocks.feed_forward(x, layer)
    return blocks.unpack(g.norm(x, decoder.layer_norm))
