"""The weights of Marian, M2M100, NLLB, BART and mBART under fairseq's names."""

import torch
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.hf.pretrained import Network
from fairseq_ext.tokenization.special_ids import PAD

FAMILIES = ("marian", "m2m_100", "bart", "mbart")
"""Their `model_type`. NLLB has that of M2M100."""
BY_TEXT = "it can still teach by its text: `fairseq-ext make-student --by-text`"
NO_ID = -1
"""In place of the model's own id, for a symbol of a dictionary that the model lacks."""

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_accurate",
    "gelu_pytorch_tanh": "gelu_accurate",
    "swish": "swish",
    "silu": "swish",
}
"""From the name of an activation in `transformers` to fairseq's."""
_FIRST_POSITION = PAD + 1  # fairseq counts positions from there.


def fairseq_flags(model: Network) -> list[str]:
    """Return the `fairseq-train` flags for a Transformer of this model's shape."""
    config = model.config
    encoder = model.get_encoder()
    if config.activation_function not in _ACTIVATIONS:
        raise InputError(f"fairseq has no activation '{config.activation_function}'; {BY_TEXT}")
    flags = f"""
        --activation-fn {_ACTIVATIONS[config.activation_function]} --dropout {config.dropout}
        --max-source-positions {config.max_position_embeddings}
        --max-target-positions {config.max_position_embeddings}
        --encoder-learned-pos --encoder-embed-dim {config.d_model}
        --encoder-layers {config.encoder_layers} --encoder-ffn-embed-dim {config.encoder_ffn_dim}
        --encoder-attention-heads {config.encoder_attention_heads}
        --decoder-learned-pos --decoder-embed-dim {config.d_model}
        --decoder-layers {config.decoder_layers} --decoder-ffn-embed-dim {config.decoder_ffn_dim}
        --decoder-attention-heads {config.decoder_attention_heads}
    """.split()
    if hasattr(encoder, "layer_norm"):
        flags += ["--encoder-normalize-before", "--decoder-normalize-before"]
    if hasattr(encoder, "layernorm_embedding"):
        flags.append("--layernorm-embedding")
    if not config.scale_embedding:
        flags.append("--no-scale-embedding")

    target_embeddings = model.get_decoder().embed_tokens.weight
    if target_embeddings.equal(model.lm_head.weight):
        flags.append("--share-decoder-input-output-embed")
        if target_embeddings.equal(encoder.embed_tokens.weight):
            flags.append("--share-all-embeddings")
    return flags


def to_fairseq(model: Network, source_ids: Tensor, target_ids: Tensor) -> dict[str, Tensor]:
    """Return a translator's weights under fairseq's names, and in the order of its dictionaries.

    Args:
        source_ids: [source dictionary] the model's own id of each symbol, or `NO_ID`.
        target_ids: the same for the target dictionary.
    """
    encoder = model.get_encoder()
    decoder = model.get_decoder()
    output_weight = model.lm_head.weight
    if hasattr(model, "final_logits_bias"):
        output_bias = model.final_logits_bias[0]
    else:
        output_bias = torch.zeros(len(output_weight))
    weights = {
        "encoder.embed_tokens.weight": _select_rows(encoder.embed_tokens.weight, source_ids),
        "decoder.embed_tokens.weight": _select_rows(decoder.embed_tokens.weight, target_ids),
        "decoder.output_projection.weight": _select_rows(output_weight, target_ids),
        "decoder.output_projection.bias": _select_rows(output_bias, target_ids),
    }
    length = model.config.max_position_embeddings
    for side, stack in (("encoder", encoder), ("decoder", decoder)):
        for name, weight in stack.named_parameters():
            if not name.startswith("embed_"):  # The layers have fairseq's names already.
                weights[f"{side}.{name}"] = weight
        weights[f"{side}.embed_positions.weight"] = _position_table(stack.embed_positions, length)
    return weights


def _select_rows(table: Tensor, ids: Tensor) -> Tensor:
    """Return the table's row for each id, and zeros for `NO_ID`."""
    rows = table[ids]
    rows[ids == NO_ID] = 0
    return rows


def _position_table(positions: nn.Module, length: int) -> Tensor:
    """Return a model's embeddings of `length` positions as a learned table of fairseq.

    Each family has positions of its own, and such a table can hold any of them.
    """
    table = positions.weight if isinstance(positions, nn.Embedding) else positions.weights
    assert isinstance(table, Tensor)
    first = getattr(positions, "offset", 0)
    return nn.functional.pad(table[first : first + length], (0, 0, _FIRST_POSITION, 0))
