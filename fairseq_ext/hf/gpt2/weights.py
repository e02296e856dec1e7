"""GPT-2's weights under fairseq's names, and back. The architectures are the same."""

from collections.abc import Iterator
from typing import Any

import torch
from fairseq.models.transformer import TransformerDecoderBase
from torch import Tensor

from fairseq_ext.errors import InputError

Weights = dict[str, Tensor]

_ACTIVATIONS = {"gelu_new": "gelu_accurate", "gelu": "gelu", "relu": "relu"}
_POSITION_OFFSET = 2  # fairseq counts positions from its padding index + 1.
_OTHER_WAY = "import this model with prompts in a .jsonl file"
_FIXED = {
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}


def fairseq_flags(config: Any) -> list[str]:
    """The `fairseq-train` flags for a stock `transformer_lm` that equals this GPT-2."""
    for name, value in _FIXED.items():
        if getattr(config, name) != value:
            raise InputError(
                f"fairseq's Transformer cannot do {name}={getattr(config, name)}; {_OTHER_WAY}"
            )
    if config.activation_function not in _ACTIVATIONS:
        raise InputError(
            f"fairseq has no activation function '{config.activation_function}'; {_OTHER_WAY}"
        )
    return f"""
        --arch transformer_lm --decoder-layers {config.n_layer}
        --decoder-embed-dim {config.n_embd} --decoder-input-dim {config.n_embd}
        --decoder-output-dim {config.n_embd} --decoder-attention-heads {config.n_head}
        --decoder-ffn-embed-dim {config.n_inner or 4 * config.n_embd}
        --activation-fn {_ACTIVATIONS[config.activation_function]}
        --dropout {config.resid_pdrop} --attention-dropout {config.attn_pdrop}
        --decoder-normalize-before --decoder-learned-pos --no-scale-embedding
        --share-decoder-input-output-embed
        --max-target-positions {config.n_positions} --tokens-per-sample {config.n_positions}
    """.split()


def gpt2_settings(decoder: TransformerDecoderBase) -> dict[str, Any]:
    """The arguments of `GPT2Config` for a stock decoder, whose weights must fit GPT-2's."""
    cfg = decoder.cfg
    activation = {ours: theirs for theirs, ours in _ACTIVATIONS.items()}.get(str(cfg.activation_fn))
    shaped = cfg.decoder.normalize_before and decoder.share_input_output_embed
    if not (activation and shaped and decoder.embed_scale == 1):
        raise InputError("this model is not shaped like GPT-2; export one that import-hf made")
    return {
        "n_layer": cfg.decoder.layers,
        "n_embd": cfg.decoder.embed_dim,
        "n_head": cfg.decoder.attention_heads,
        "n_inner": cfg.decoder.ffn_embed_dim,
        "n_positions": decoder.max_positions(),
        "activation_function": activation,
    }


def _pairs(layers: int) -> Iterator[tuple[str, list[str]]]:
    """Each GPT-2 parameter, but for the embeddings, with the fairseq ones that it joins."""
    modules = {
        "ln_1": ["self_attn_layer_norm"],
        "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attn.c_proj": ["self_attn.out_proj"],
        "ln_2": ["final_layer_norm"],
        "mlp.c_fc": ["fc1"],
        "mlp.c_proj": ["fc2"],
    }
    for kind in ("weight", "bias"):
        yield f"ln_f.{kind}", [f"layer_norm.{kind}"]
        for layer in range(layers):
            for theirs, ours in modules.items():
                yield f"h.{layer}.{theirs}.{kind}", [f"layers.{layer}.{n}.{kind}" for n in ours]


def to_fairseq(weights: Weights, layers: int, places: Tensor, symbols: int) -> Weights:
    """From a `GPT2Model`'s weights to a decoder's.

    Args:
        places: [GPT-2's vocabulary] each token's index among the dictionary's `symbols`.
    """
    # A symbol that GPT-2 lacks gets the mean embedding. Its logit is then the mean logit, so its
    # probability is below 1 / vocabulary. A zero row would win: real GPT-2 logits are near -100.
    embeddings = weights["wte.weight"].mean(dim=0).repeat(symbols, 1)
    embeddings[places] = weights["wte.weight"]
    positions = torch.nn.functional.pad(weights["wpe.weight"], (0, 0, _POSITION_OFFSET, 0))
    result = {"embed_tokens.weight": embeddings, "embed_positions.weight": positions}
    for theirs, ours in _pairs(layers):
        result.update(zip(ours, weights[theirs].t().chunk(len(ours)), strict=True))
    return result


def to_gpt2(weights: Weights, layers: int, places: Tensor) -> Weights:
    """The inverse of `to_fairseq`."""
    names = {name for _, ours in _pairs(layers) for name in ours}
    if odd := set(weights) ^ {*names, "embed_tokens.weight", "embed_positions.weight"}:
        raise InputError(f"this model is not shaped like GPT-2: the two differ in {min(odd)}")
    result = {theirs: torch.cat([weights[n] for n in ours]).t() for theirs, ours in _pairs(layers)}
    result["wte.weight"] = weights["embed_tokens.weight"][places]
    result["wpe.weight"] = weights["embed_positions.weight"][_POSITION_OFFSET:]
    return result
