"""The named sizes of `nat_fertility`. A flag on the command line overrides any of their values."""

import logging
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY, register_model_architecture
from fairseq.models.transformer import base_architecture
from omegaconf import DictConfig

from fairseq_ext.nat.student.arguments import set_default, set_value
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.student.variant import Variant

logger = logging.getLogger(__name__)

_SMALL: dict[str, Any] = {
    "layers": 3,
    "embed_dim": 256,
    "ffn_embed_dim": 1024,
    "attention_heads": 4,
    "normalize_before": True,
}
_FAST: dict[str, Any] = {
    "decoder_ffn_embed_dim": 512,
    "nat_rich_inputs": True,
    "nat_no_self_mask": True,
    "nat_shortlist": True,
}


def _read_hydra(args: DictConfig) -> None:
    """Take `encoder: {layers: 2}`, the stock Transformer's form, for `encoder_layers: 2`.

    fairseq would fill such a group up with the base sizes, and passes over a misspelt key.
    """
    for group in ("encoder", "decoder"):
        for name, value in (args.pop(group, None) or {}).items():
            args[f"{group}_{name}"] = value
    parser = ArgumentParser()
    ARCH_MODEL_REGISTRY.get(args._name, FertilityTransformer).add_args(parser)
    base_architecture(filled := Namespace())
    known = {"_name", "arch", "quant_noise", "max_source_positions", "max_target_positions"}
    known |= {*vars(filled), *(action.dest for action in parser._actions)}
    for name in (name for name in args if name not in known):
        logger.warning("model.%s is no setting of nat_fertility, and has no effect", name)


def _forget_unused_variant(args: Namespace) -> None:
    """In format 1, Hydra's settings of the variant were saved, but had no effect on the model."""
    from_hydra = isinstance(args, DictConfig) or not hasattr(args, "arch")
    if from_hydra and getattr(args, "nat_format", None) == 1:
        for name in (f"nat_{switch.name}" for switch in fields(Variant)):
            if getattr(args, name, None):
                logger.warning("this student was trained without model.%s, which it names", name)
                set_value(args, name, None)


def _fill(
    args: Namespace, share_all_embeddings: bool, fixed: dict[str, Any] | None = None, **size: Any
) -> None:
    """Set what the user left open. The decoder follows the encoder's size, unless `fixed`."""
    if isinstance(args, DictConfig) and "decoder_output_dim" not in args:  # A saved model has it.
        _read_hydra(args)
    _forget_unused_variant(args)
    for name, value in (fixed or {}).items():
        set_default(args, name, value)
    for name, value in size.items():
        set_default(args, f"decoder_{name}", set_default(args, f"encoder_{name}", value))
    set_default(args, "share_all_embeddings", share_all_embeddings)
    base_architecture(args)


@register_model_architecture("nat_fertility", "nat_fertility")
def base(args: Namespace) -> None:
    """Transformer base, the paper's size for WMT."""
    _fill(args, True, layers=6, embed_dim=512, ffn_embed_dim=2048, attention_heads=8)


@register_model_architecture("nat_fertility", "nat_fertility_iwslt")
def iwslt(args: Namespace) -> None:
    """The paper's size for IWSLT. It prints a width of 287, but its authors' code has 278."""
    _fill(args, False, layers=5, embed_dim=278, ffn_embed_dim=507, attention_heads=2)


@register_model_architecture("nat_fertility", "nat_fertility_small")
def small(args: Namespace) -> None:
    """A size that trains on a CPU."""
    _fill(args, True, **_SMALL)


@register_model_architecture("nat_fertility", "nat_fertility_fast")
def fast(args: Namespace) -> None:
    """The small encoder, with a decoder that is built for speed and has all our additions."""
    _fill(args, True, _FAST | {"decoder_layers": 2, "nat_spare_copies": 0.5}, **_SMALL)


@register_model_architecture("nat_fertility", "nat_fertility_faster")
def faster(args: Namespace) -> None:
    """As `fast`, with one decoder layer and fewer spare copies. N-grams make up for them."""
    _fill(args, True, _FAST | {"decoder_layers": 1, "nat_spare_copies": 0.3}, **_SMALL)
