"""Let a vision model's run resume from an `hf_causal_lm` checkpoint of format 1.

Its optimizer lists weights that got no gradient, and that no longer train. They have no state.
"""

from functools import wraps
from typing import Any

from fairseq import checkpoint_utils


def _migrate(weights: dict[str, Any], optimizer: dict[str, Any]) -> None:
    names = [name for name in weights if "." in name]
    for group in optimizer.get("param_groups", ()):
        if optimizer.get("state") and len(group["params"]) == len(names):
            pairs = zip(group["params"], names, strict=True)
            group["params"] = [
                i for i, name in pairs if i in optimizer["state"] or "expert" in name
            ]


def apply() -> bool:
    stock = checkpoint_utils._upgrade_state_dict

    @wraps(stock)
    def _upgrade_state_dict(state: dict[str, Any]) -> dict[str, Any]:
        weights = state.get("model") or {}
        if "digest" in weights and weights.get("format") == 1:
            _migrate(weights, state.get("last_optimizer_state") or {})
        return stock(state)

    checkpoint_utils._upgrade_state_dict = _upgrade_state_dict
    return True
