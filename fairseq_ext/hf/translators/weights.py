"""The weights of Marian, M2M100, NLLB, BART and mBART under fairseq's names."""

from typing import Any

import torch
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.tokenization.special_ids import PAD

FAMILIES = ("marian", "m2m_100", "bart", "mbart")
"""Their `model_type`. NLLB has that of M2M100."""
BY_TEXT = "it can still teach by its text: `fairseq-ext make-student --by-text`"

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "swish": "swish", "silu": "swish"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_accurate")
_SIDES = ("encoder", "decoder")


def fairseq_flags(model: Any) -> list[str]:
    """The `fairseq-train` flags for a Transformer of this model's shape."""
    config = model.config
    encoder = model.get_encoder()
    if config.activation_function not in _ACTIVATIONS:
        raise InputError(f"fairseq has no activation '{config.activation_function}'; {BY_TEXT}")
    flags = f"""
        --activation-fn {_ACTIVATIONS[config.activation_function]} --dropout {config.dropout}
        --max-source-positions {config.max_position_embeddings}
        --max-target-positions {config.max_position_embeddings}
    """.split()
    for side in _SIDES:
        flags += [f"--{side}-learned-pos", f"--{side}-embed-dim", str(config.d_model)]
        for ours, theirs in (("layers",) * 2, ("attention-heads", "attention_heads")):
            flags += [f"--{side}-{ours}", str(getattr(config, f"{side}_{theirs}"))]
        flags += [f"--{side}-ffn-embed-dim", str(getattr(config, f"{side}_ffn_dim"))]
        flags += [f"--{side}-normalize-before"] * hasattr(encoder, "layer_norm")
    read, before, written = (layer.weight for layer in _tables(model))
    switches = {
        "--layernorm-embedding": hasattr(encoder, "layernorm_embedding"),
        "--no-scale-embedding": not config.scale_embedding,
        "--share-decoder-input-output-embed": before.equal(written),
        "--share-all-embeddings": before.equal(written) and before.equal(read),
    }
    return flags + [flag for flag, is_on in switches.items() if is_on]


def _tables(model: Any) -> tuple[nn.Embedding, nn.Embedding, nn.Linear]:
    return model.get_encoder().embed_tokens, model.get_decoder().embed_tokens, model.lm_head


def to_fairseq(model: Any, source: Tensor, target: Tensor) -> dict[str, Tensor]:
    """
    Args:
        source: [source dictionary] the model's own id of each symbol, or -1, which gets zeros.
        target: the same for the target dictionary.
    """

    def rows(table: Tensor, ids: Tensor) -> Tensor:
        return table[ids].index_fill_(0, (ids < 0).nonzero()[:, 0], 0)

    read, before, written = (layer.weight for layer in _tables(model))
    bias = getattr(model, "final_logits_bias", torch.zeros(1, len(written)))[0]
    weights = {
        "encoder.embed_tokens.weight": rows(read, source),
        "decoder.embed_tokens.weight": rows(before, target),
        "decoder.output_projection.weight": rows(written, target),
        "decoder.output_projection.bias": rows(bias, target),
    }
    for side, stack in zip(_SIDES, (model.get_encoder(), model.get_decoder()), strict=True):
        named = stack.named_parameters()
        weights |= {f"{side}.{name}": x for name, x in named if not name.startswith("embed_")}
        # Each family has positions of its own, which a learned table can hold.
        positions = stack.embed_positions
        table = positions.weight if isinstance(positions, nn.Embedding) else positions.weights
        table = table[getattr(positions, "offset", 0) :][: model.config.max_position_embeddings]
        weights[f"{side}.embed_positions.weight"] = nn.functional.pad(table, (0, 0, PAD + 1, 0))
    return weights
