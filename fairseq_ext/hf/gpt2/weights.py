"""GPT-2's weights under fairseq's names, and back. The architectures are the same."""

from typing import Any

import torch
from fairseq.models.transformer import TransformerDecoderBase
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.hf.pretrained import Config

Weights = dict[str, Tensor]

_ACTIVATIONS = {"gelu_new": "gelu_accurate", "gelu": "gelu", "relu": "relu"}
"""From GPT-2's name of an activation to fairseq's."""
_BLOCK_MODULES = {
    "ln_1": ["self_attn_layer_norm"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.out_proj"],
    "ln_2": ["final_layer_norm"],
    "mlp.c_fc": ["fc1"],
    "mlp.c_proj": ["fc2"],
}
"""Each module of a GPT-2 block, with the modules of a fairseq layer that it joins."""
_REQUIRED_SETTINGS = {
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_POSITION_OFFSET = 2  # fairseq counts positions from its padding index + 1.
_ADVICE = "import this model with prompts in a .jsonl file"


def fairseq_flags(config: Config) -> list[str]:
    """Return the `fairseq-train` flags for a stock `transformer_lm` that equals this GPT-2."""
    for name, required in _REQUIRED_SETTINGS.items():
        value = getattr(config, name)
        if value != required:
            raise InputError(f"fairseq's Transformer cannot do {name}={value}; {_ADVICE}")
    if config.activation_function not in _ACTIVATIONS:
        raise InputError(
            f"fairseq has no activation function '{config.activation_function}'; {_ADVICE}"
        )
    inner_width = config.n_inner or 4 * config.n_embd  # GPT-2's default.
    return f"""
        --arch transformer_lm --decoder-layers {config.n_layer}
        --decoder-embed-dim {config.n_embd} --decoder-input-dim {config.n_embd}
        --decoder-output-dim {config.n_embd} --decoder-attention-heads {config.n_head}
        --decoder-ffn-embed-dim {inner_width}
        --activation-fn {_ACTIVATIONS[config.activation_function]}
        --dropout {config.resid_pdrop} --attention-dropout {config.attn_pdrop}
        --decoder-normalize-before --decoder-learned-pos --no-scale-embedding
        --share-decoder-input-output-embed
        --max-target-positions {config.n_positions} --tokens-per-sample {config.n_positions}
    """.split()


def gpt2_settings(decoder: TransformerDecoderBase) -> dict[str, Any]:
    """Return the arguments of `GPT2Config` for a stock decoder, whose weights must fit GPT-2's."""
    cfg = decoder.cfg
    gpt2_activations = {ours: theirs for theirs, ours in _ACTIVATIONS.items()}
    activation = gpt2_activations.get(str(cfg.activation_fn))
    is_like_gpt2 = (
        activation is not None
        and cfg.decoder.normalize_before
        and decoder.share_input_output_embed
        and decoder.embed_scale == 1
    )
    if not is_like_gpt2:
        raise InputError("this model is not shaped like GPT-2; export one that import-hf made")
    return {
        "n_layer": cfg.decoder.layers,
        "n_embd": cfg.decoder.embed_dim,
        "n_head": cfg.decoder.attention_heads,
        "n_inner": cfg.decoder.ffn_embed_dim,
        "n_positions": decoder.max_positions(),
        "activation_function": activation,
    }


def _parameter_names(layers: int) -> dict[str, list[str]]:
    """Map each GPT-2 parameter, but for the embeddings, to the fairseq ones that it joins."""
    names = {}
    for kind in ("weight", "bias"):
        names[f"ln_f.{kind}"] = [f"layer_norm.{kind}"]
        for layer in range(layers):
            for gpt2_module, fairseq_modules in _BLOCK_MODULES.items():
                fairseq_names = [f"layers.{layer}.{module}.{kind}" for module in fairseq_modules]
                names[f"h.{layer}.{gpt2_module}.{kind}"] = fairseq_names
    return names


def to_fairseq(weights: Weights, layers: int, indices: Tensor, dictionary_size: int) -> Weights:
    """Convert a `GPT2Model`'s weights to those of a fairseq decoder.

    Args:
        indices: [GPT-2's vocabulary] each token's index in the dictionary.
    """
    # A symbol that GPT-2 lacks gets the mean embedding. Its logit is then the mean logit, so its
    # probability is below 1 / vocabulary. A zero row would win: real GPT-2 logits are near -100.
    mean_embedding = weights["wte.weight"].mean(dim=0)
    embeddings = mean_embedding.repeat(dictionary_size, 1)
    embeddings[indices] = weights["wte.weight"]
    positions = torch.nn.functional.pad(weights["wpe.weight"], (0, 0, _POSITION_OFFSET, 0))
    converted = {"embed_tokens.weight": embeddings, "embed_positions.weight": positions}
    for gpt2_name, fairseq_names in _parameter_names(layers).items():
        joined = weights[gpt2_name].t()  # GPT-2 keeps a matrix as [inputs, outputs].
        parts = joined.chunk(len(fairseq_names))
        converted.update(zip(fairseq_names, parts, strict=True))
    return converted


def to_gpt2(weights: Weights, layers: int, indices: Tensor) -> Weights:
    """Convert a fairseq decoder's weights to those of a `GPT2Model`.

    Args:
        indices: [GPT-2's vocabulary] each token's index in the dictionary.
    """
    names = _parameter_names(layers)
    expected = {"embed_tokens.weight", "embed_positions.weight"}
    for fairseq_names in names.values():
        expected.update(fairseq_names)
    unmatched = expected.symmetric_difference(weights)
    if unmatched:
        raise InputError(f"this model is not shaped like GPT-2: the two differ in {min(unmatched)}")

    converted = {
        "wte.weight": weights["embed_tokens.weight"][indices],
        "wpe.weight": weights["embed_positions.weight"][_POSITION_OFFSET:],
    }
    for gpt2_name, fairseq_names in names.items():
        joined = torch.cat([weights[name] for name in fairseq_names])
        converted[gpt2_name] = joined.t()
    return converted
