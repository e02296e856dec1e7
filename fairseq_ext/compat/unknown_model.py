"""Name the architecture of a checkpoint whose model is not registered.

fairseq's own message fails as it is formatted, and ends in an `IndexError`.
"""

from functools import wraps
from typing import Any

from fairseq import models

from fairseq_ext.errors import InputError

UNREGISTERED = "which is not registered; give the folder that defines it as --user-dir"


def apply() -> bool:
    stock = models.build_model

    @wraps(stock)
    def build_model(cfg: Any, *args: Any, **kwargs: Any) -> Any:
        name = getattr(cfg, "_name", None) or getattr(cfg, "arch", None)
        is_known = name in models.ARCH_MODEL_REGISTRY or name in models.MODEL_DATACLASS_REGISTRY
        if name and not is_known:
            raise InputError(f"this model has --arch {name}, {UNREGISTERED}")
        return stock(cfg, *args, **kwargs)

    models.build_model = build_model
    return True
