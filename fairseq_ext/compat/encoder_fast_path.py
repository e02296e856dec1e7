"""Do without the fused encoder layer of fairseq 0.12.2.

On that release it fails on padded input ("Mask Type should be defined"), so it is switched off.
Its copies of the weights get no gradient, so `DistributedDataParallel` is told not to wait for one.
Other builds lack the layer, and refuse a checkpoint that holds the copies.
"""

import re
from functools import wraps
from typing import Any

from fairseq.models.transformer import TransformerModelBase
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

_COPIES = (
    "in_proj_weight",
    "in_proj_bias",
    "out_proj_weight",
    "out_proj_bias",
    "fc1_weight",
    "fc1_bias",
    "fc2_weight",
    "fc2_bias",
)
_LAYER_PARAMETER = re.compile(r"encoder\.layers\.\d+\.(?P<attribute>\w+)")


def is_copy(name: str) -> bool:
    """Whether a model's parameter is one of the fused layer's idle copies of the weights."""
    match = _LAYER_PARAMETER.fullmatch(name)
    return match is not None and match["attribute"] in _COPIES


def apply() -> bool:
    stock_upgrade = TransformerEncoderLayerBase.upgrade_state_dict_named
    stock_init = TransformerModelBase.__init__

    @wraps(stock_init)
    def __init__(self: TransformerModelBase, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        # Freezing them would also do, but the optimizer's saved state counts them.
        copies = [name for name, _ in self.named_parameters() if is_copy(name)]
        if copies:
            self._ddp_params_and_buffers_to_ignore = copies

    @wraps(stock_upgrade)
    def upgrade_state_dict_named(
        self: TransformerEncoderLayerBase, state_dict: dict[str, Any], name: str
    ) -> None:
        stock_upgrade(self, state_dict, name)
        if hasattr(self, "can_use_fastpath"):
            self.can_use_fastpath = False
        for copy in _COPIES:
            if not hasattr(self, copy):
                state_dict.pop(f"{name}.{copy}", None)

    TransformerEncoderLayerBase.upgrade_state_dict_named = upgrade_state_dict_named
    TransformerModelBase.__init__ = __init__
    return True
