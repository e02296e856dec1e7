"""Unlikelihood training and fertility-based non-autoregressive translation for fairseq.

Importing the package repairs fairseq and registers the criterions, the model and the task.
The public Python names are those in `__all__`, here and in `fairseq_ext.ops`. Everything else is
private and may change in any release.
"""

import logging

# Importing fairseq sets a root logger that has no handler to DEBUG, for the whole program.
_placeholder = logging.NullHandler()
logging.root.addHandler(_placeholder)
try:
    from fairseq_ext import compat
finally:
    logging.root.removeHandler(_placeholder)

compat.apply_repairs()

# fairseq never imports a plugin's criterions, and skips its tasks and models once it is loaded.
from fairseq_ext import criterions, models, ops, tasks  # noqa: E402, F401
from fairseq_ext.errors import InputError  # noqa: E402
from fairseq_ext.tasks.translator import Translator  # noqa: E402

__all__ = ["InputError", "Translator", "ops"]
