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

_RETIRED_SETTINGS = ("ul_triton",)
_NEW_CRITERION_NAMES = {
    "ChatCriterion": "SequenceCriterion",
    "ChatTokenCriterion": "TokenCriterion",
}


def _upgrade_settings(args: Namespace, weights: dict[str, Any]) -> None:
    """Prepare an old checkpoint's settings for fairseq's upgrade, in place."""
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
    model_class = ARCH_MODEL_REGISTRY.get(settings.get("arch"))
    if model_class is not None and issubclass(model_class, TransformerLanguageModel):
        # It knows the old names and defaults, but the upgrade discards them without calling it.
        base_lm_architecture(args)
        args.no_decoder_final_norm = "decoder.layer_norm.weight" not in weights


def _keep_final_norm(weights: dict[str, Any]) -> None:
    """Mark a decoder that has a final layer norm as one of version 3, so that it keeps it.

    Release 0.6 gave this layer to decoders of version 2. Later ones drop it without a word.
    """
    if "decoder.layer_norm.weight" in weights and weights.get("decoder.version") == 2:
        weights["decoder.version"] = torch.tensor([3.0])


def _upgrade_criterion(state: dict[str, Any]) -> None:
    """Drop the saved settings that our criterions have lost, and give their classes' new names."""
    cfg = state.get("cfg") or {}
    criterion = cfg.get("criterion")
    if isinstance(criterion, DictConfig):
        with open_dict(criterion):
            for name in _RETIRED_SETTINGS:
                criterion.pop(name, None)
    for entry in state["optimizer_history"]:
        saved_name = entry["criterion_name"]
        if saved_name in _NEW_CRITERION_NAMES:
            entry["criterion_name"] = _NEW_CRITERION_NAMES[saved_name]


def apply() -> bool:
    stock = checkpoint_utils._upgrade_state_dict

    @wraps(stock)
    def _upgrade_state_dict(state: dict[str, Any]) -> dict[str, Any]:
        if state.get("args") is not None:
            _upgrade_settings(state["args"], state["model"])
            _keep_final_norm(state["model"])
        state = stock(state)
        _upgrade_criterion(state)
        return state

    checkpoint_utils._upgrade_state_dict = _upgrade_state_dict
    return True
