"""Libraries that only some commands need."""

import importlib
from typing import Any

from fairseq_ext.errors import InputError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs {error.name}; run `pip install '.[{extra}]'` in the fairseq-ext checkout"
        ) from None
