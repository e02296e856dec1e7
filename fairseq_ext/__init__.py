"""Unlikelihood training and fertility-based non-autoregressive translation for fairseq.

Importing the package imports neither torch nor fairseq. Once fairseq is loaded, before or after it,
fairseq is repaired and knows the criterions, the models and the tasks.

The public Python names are those in `__all__`, here, in `fairseq_ext.ops` and in
`fairseq_ext.api`. Everything else is private and may change in any release.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from fairseq_ext import loading
from fairseq_ext.errors import InputError

if TYPE_CHECKING:
    from fairseq_ext import ops
    from fairseq_ext.translator import Translator

__all__ = ["InputError", "Translator", "ops"]


def __getattr__(name: str) -> object:
    if name == "ops":
        return import_module("fairseq_ext.ops")
    if name == "Translator":
        return import_module("fairseq_ext.translator").Translator
    raise AttributeError(f"module 'fairseq_ext' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# ONNX Runtime reads this as it is imported. Without it, it sends telemetry from a thread that also
# makes a forked child hang at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
loading.attach_to_libraries()
