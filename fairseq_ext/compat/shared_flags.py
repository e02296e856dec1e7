"""Give a value to a flag that two parts share, where one leaves it unset and the other needs it.

`--tokenizer moses` needs the languages that a translation task leaves unset without `-s` and `-t`,
so every command ends in Hydra's traceback. They are now read from the data folder, as the task
reads them. Any other such setting, like `--post-process` for `--criterion ctc`, gets its default.
"""

import copy
import os
from argparse import Namespace
from dataclasses import MISSING, fields, is_dataclass
from functools import wraps
from typing import Any

from fairseq import utils as fairseq_utils
from fairseq.data import data_utils
from fairseq.data.encoders.moses_tokenizer import MosesTokenizerConfig
from fairseq.dataclass import utils

from fairseq_ext.tokenization.languages import primary_language


def _folder_languages(args: Namespace) -> dict[str, str]:
    """Find the languages of the data folder, by the names of their settings, as Moses has them."""
    data = getattr(args, "data", None) or ""
    folder = fairseq_utils.split_paths(data)[0]
    if not os.path.isdir(folder):
        return {}
    source, target = data_utils.infer_language_pair(folder)
    if source is None:
        return {}
    return {"source_lang": primary_language(source), "target_lang": primary_language(target)}


def _unset_defaults(config: Any, args: Namespace) -> dict[str, Any]:
    """Find the defaults of the settings that cannot be None in this dataclass, and are so."""
    defaults = {}
    for field in fields(config):
        is_unset = getattr(args, field.name, MISSING) is None
        needs_value = field.type in (str, int, float, bool)
        if is_unset and needs_value and field.default not in (None, MISSING):
            defaults[field.name] = field.default
    return defaults


def _fill_unset(config: Any, args: Namespace) -> Namespace:
    """Copy the arguments, with a value for each unset one that this dataclass needs."""
    filled = copy.copy(args)
    for name, default in _unset_defaults(config, args).items():
        value = default
        if name in ("source_lang", "target_lang"):
            value = _folder_languages(args).get(name, default)
        setattr(filled, name, value)
    return filled


def apply() -> bool:
    stock = utils._override_attr
    overrides = stock("tokenizer", MosesTokenizerConfig, Namespace(source_lang=None))
    if "tokenizer.source_lang=null" not in overrides:
        return False

    @wraps(stock)
    def _override_attr(sub_node: str, data_class: Any, args: Any) -> list[str]:
        if is_dataclass(data_class) and isinstance(args, Namespace):
            args = _fill_unset(data_class, args)
        return stock(sub_node, data_class, args)

    utils._override_attr = _override_attr
    return True
