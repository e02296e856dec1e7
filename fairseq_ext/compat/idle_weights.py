"""Let a vision model's run resume from an `hf_causal_lm` checkpoint of format 1.

Its optimizer lists weights that got no gradient, and that no longer train. They have no state.
"""

from functools import wraps
from typing import Any

from fairseq import checkpoint_utils


def _drop_idle_parameters(weights: dict[str, Any], optimizer: dict[str, Any]) -> None:
    """Take the parameters that have no state out of a saved optimizer's lists.

    An expert stays: no one text reaches all of them, so one without state may still train.
    """
    state = optimizer.get("state")
    if not state:
        return
    names = [name for name in weights if "." in name]  # Not `format` and `digest`.
    for group in optimizer.get("param_groups", ()):
        if len(group["params"]) != len(names):
            continue
        kept = []
        for parameter, name in zip(group["params"], names, strict=True):
            if parameter in state or "expert" in name:
                kept.append(parameter)
        group["params"] = kept


def apply() -> bool:
    stock = checkpoint_utils._upgrade_state_dict

    @wraps(stock)
    def _upgrade_state_dict(state: dict[str, Any]) -> dict[str, Any]:
        weights = state.get("model") or {}
        if "digest" in weights and weights.get("format") == 1:
            optimizer = state.get("last_optimizer_state") or {}
            _drop_idle_parameters(weights, optimizer)
        return stock(state)

    checkpoint_utils._upgrade_state_dict = _upgrade_state_dict
    return True
