"""The files of a Hugging Face model's folder, which are kept byte for byte.

`transformers` would leave some out and rewrite others, in a form that its older versions misread.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.staging import digest_files
from fairseq_ext.hf.adapter_base import find_base_model
from fairseq_ext.hf.pretrained import load_config

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
"""It stands in place of `WEIGHTS` if the weights are in several files."""

_TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "tekken.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_PROCESSOR_FILES = ("*processor_config.json",)
_CONFIG_FILES = ("config.json", "generation_config.json")
_CODE_FILES = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")
_LICENCE_FILES = ("LICEN[CS]E*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*")
_NOTE_FILES = ("README.md", *_LICENCE_FILES)
# A list, since a user's folder may also hold logs and notes, which an export must not hand on.
_SIDE_FILES = _TOKENIZER_FILES + _PROCESSOR_FILES + _CONFIG_FILES + _CODE_FILES + _NOTE_FILES


def local_folder(name: str | Path) -> Path:
    """Return a model's folder. For one on the hub, that is its place in the cache.

    Only its side files are fetched. Its weights come there as it is loaded.
    """
    if Path(name).is_dir():
        return Path(name)
    load_config(name)  # It explains a wrong name.
    hub = require("huggingface_hub", "hf")
    return Path(hub.snapshot_download(str(name), allow_patterns=list(_SIDE_FILES)))


def side_files(folder: Path) -> list[Path]:
    """List all of a model's files but its weights, relative to the folder."""
    return _find_files(folder, _SIDE_FILES)


def working_files(folder: Path) -> list[Path]:
    """List the side files that decide what a model computes: not its card or its licence."""
    notes = _find_files(folder, _NOTE_FILES)
    return [file for file in side_files(folder) if file not in notes]


def weight_files(folder: Path) -> list[Path]:
    """List the safetensors files that `transformers` loads, if there are any."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    index = folder / WEIGHTS_INDEX
    if not index.is_file():
        return []
    file_of_tensor = json.loads(index.read_bytes())["weight_map"]
    names = sorted(set(file_of_tensor.values()))
    if any(Path(name).name != name for name in names):
        raise InputError(f"{index} names files outside its folder; save the model again")
    return [folder / name for name in names]


def _find_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """List the files that match any of the patterns, in order and relative to the folder."""
    files: set[Path] = set()
    for pattern in patterns:
        files.update(file for file in folder.glob(pattern) if file.is_file())
    return sorted(file.relative_to(folder) for file in files)


def copy_side_files(name: str | Path, out: Path) -> None:
    """Copy all of a model's files but its weights.

    An adapter has those of its base, and perhaps a tokenizer of its own.
    """
    folder = local_folder(name)
    base = find_base_model(name)
    if base is None:
        _copy_files(folder, side_files(folder), out)
        return
    own_tokenizer = _find_files(folder, _TOKENIZER_FILES)
    copy_side_files(base, out)
    if own_tokenizer:
        for file in _find_files(out, _TOKENIZER_FILES):
            (out / file).unlink()
        _copy_files(folder, own_tokenizer, out)


def copy_tokenizer(folder: Path, out: Path) -> None:
    """Copy a model's tokenizer and its licence, for an adapter.

    A `config.json` would make the adapter's folder look like a whole model.
    """
    files = _find_files(folder, _TOKENIZER_FILES + _PROCESSOR_FILES + _LICENCE_FILES)
    _copy_files(folder, files, out)


def _copy_files(folder: Path, files: list[Path], out: Path) -> None:
    for file in files:
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / file, out / file)


def set_precision(folder: Path, dtype: torch.dtype | None) -> None:
    """Write a precision into a model's config, and into those of the model's parts.

    It goes under whichever name each config has for it. Without a `dtype`, nothing changes.
    """
    if dtype is None:
        return
    precision = str(dtype).removeprefix("torch.")

    def with_precision(fields: dict[str, Any]) -> dict[str, Any]:
        for key in ("dtype", "torch_dtype"):
            if key in fields:
                fields[key] = precision
        return fields

    file = folder / "config.json"
    config = json.loads(file.read_bytes(), object_hook=with_precision)
    file.write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def fingerprint(name: str | Path, list_files: Callable[[Path], list[Path]] = side_files) -> str:
    """Digest a model's weights, and the side files that `list_files` gives.

    A model on the hub goes by its commit. An adapter's digest includes that of its base.
    """
    folder = Path(name)
    if not folder.is_dir():
        return local_folder(name).name
    base = find_base_model(name)
    weights = sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])
    others = [folder / file for file in list_files(folder)]
    digest = digest_files(weights + others)
    if base is not None:
        digest += fingerprint(base, list_files)
    return digest
