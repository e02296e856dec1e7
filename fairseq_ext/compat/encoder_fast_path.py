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

_COPIES = [
    f"{module}_{kind}"
    for module in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
]


def is_copy(name: str) -> bool:
    """Whether a model's parameter is one of the copies."""
    return re.fullmatch(rf"encoder\.layers\.\d+\.({'|'.join(_COPIES)})", name) is not None


def apply() -> bool:
    stock = TransformerEncoderLayerBase.upgrade_state_dict_named
    stock_init = TransformerModelBase.__init__

    @wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        # Freezing them would also do, but the optimizer's saved state counts them.
        if unused := [name for name, _ in self.named_parameters() if is_copy(name)]:
            self._ddp_params_and_buffers_to_ignore = unused

    @wraps(stock)
    def upgrade_state_dict_named(self: Any, state_dict: dict[str, Any], name: str) -> None:
        stock(self, state_dict, name)
        if hasattr(self, "can_use_fastpath"):
            self.can_use_fastpath = False
        for copy in _COPIES:
            if not hasattr(self, copy):
                state_dict.pop(f"{name}.{copy}", None)

    TransformerEncoderLayerBase.upgrade_state_dict_named = upgrade_state_dict_named
    TransformerModelBase.__init__ = __init__
    return True
