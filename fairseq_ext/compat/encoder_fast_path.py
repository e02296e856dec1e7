"""Do without the fused encoder layer of fairseq 0.12.2.

On that release it fails on padded input ("Mask Type should be defined"), so it is switched off.
Other builds lack it, and refuse the copies of the weights that 0.12.2 saves for it.
"""

from functools import wraps
from typing import Any

from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

_COPIES = [
    f"{module}_{kind}"
    for module in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
]


def apply() -> bool:
    stock = TransformerEncoderLayerBase.upgrade_state_dict_named

    @wraps(stock)
    def upgrade_state_dict_named(self: Any, state_dict: dict[str, Any], name: str) -> None:
        stock(self, state_dict, name)
        if hasattr(self, "can_use_fastpath"):
            self.can_use_fastpath = False
        for copy in _COPIES:
            if not hasattr(self, copy):
                state_dict.pop(f"{name}.{copy}", None)

    TransformerEncoderLayerBase.upgrade_state_dict_named = upgrade_state_dict_named
    return True
