"""Mend what fairseq's own upgrade gets wrong in checkpoints of release 0.10 and before.

Those keep their settings in one namespace, `args`. It also brings our own criterions' saved
settings and class names up to date, since fairseq refuses any that it does not know.
"""

from argparse import Namespace
from functools import wraps
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.models import ARCH_MODEL_REGISTRY
from fairseq.models.transformer_lm import TransformerLanguageModel, base_lm_architecture
from fairseq.registry import REGISTRIES
from omegaconf import DictConfig, open_dict

_RETIRED = ("ul_triton",)
_RENAMED = {"ChatCriterion": "SequenceCriterion", "ChatTokenCriterion": "TokenCriterion"}


def _upgrade_settings(args: Namespace, weights: dict[str, Any]) -> None:
    settings = vars(args)
    # Their defaults are references to other settings, and the upgrade takes that text for True.
    for name in ("add_bos_token", "tpu", "use_plasma_view"):
        settings.setdefault(name, False)
    if settings.get("sample_break_mode", "") is None:
        args.sample_break_mode = "none"
    # A model needs none of these, so it need not fail for one that came from a fork.
    for name in ("criterion", "optimizer", "lr_scheduler"):
        if settings.get(name) not in REGISTRIES[name]["registry"]:
            settings.pop(name, None)
    if issubclass(ARCH_MODEL_REGISTRY.get(settings.get("arch"), object), TransformerLanguageModel):
        # It knows the old names and defaults, but the upgrade discards them without calling it.
        base_lm_architecture(args)
        args.no_decoder_final_norm = "decoder.layer_norm.weight" not in weights


def _keep_final_norm(weights: dict[str, Any]) -> None:
    """Release 0.6 gave this layer to decoders of version 2. Later ones drop it without a word."""
    if "decoder.layer_norm.weight" in weights and weights.get("decoder.version") == 2:
        weights["decoder.version"] = torch.tensor([3.0])


def _drop_retired(criterion: object) -> None:
    if isinstance(criterion, DictConfig):
        with open_dict(criterion):
            for name in _RETIRED:
                criterion.pop(name, None)


def apply() -> bool:
    stock = checkpoint_utils._upgrade_state_dict

    @wraps(stock)
    def _upgrade_state_dict(state: dict[str, Any]) -> dict[str, Any]:
        if state.get("args") is not None:
            _upgrade_settings(state["args"], state["model"])
            _keep_final_norm(state["model"])
        state = stock(state)
        _drop_retired((state.get("cfg") or {}).get("criterion"))
        for entry in state["optimizer_history"]:
            entry["criterion_name"] = _RENAMED.get(entry["criterion_name"], entry["criterion_name"])
        return state

    checkpoint_utils._upgrade_state_dict = _upgrade_state_dict
    return True
