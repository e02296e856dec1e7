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
from fairseq_ext.hf.adapter_base import adapted_from
from fairseq_ext.hf.pretrained import load_config

INDEX = "model.safetensors.index.json"
_TOKENIZER = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "tekken.json"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
    "additional_chat_templates/*.jinja",
)
_TERMS = ("LICEN[CS]E*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*")
# A list, since a user's folder may also hold logs and notes, which an export must not hand on.
_OTHERS = (
    *("config.json", "generation_config.json", "*processor_config.json", "README.md", *_TERMS),
    *(f"{kind}_*.py" for kind in ("configuration", "modeling", "tokenization", "*processing")),
)


def local_folder(name: str | Path) -> Path:
    """For a model on the hub, its place in the cache. Its weights come there as it is loaded."""
    if Path(name).is_dir():
        return Path(name)
    load_config(name)  # It explains a wrong name.
    hub = require("huggingface_hub", "hf")
    return Path(hub.snapshot_download(str(name), allow_patterns=[*_TOKENIZER, *_OTHERS]))


def side_files(folder: Path, patterns: tuple[str, ...] = _TOKENIZER + _OTHERS) -> list[Path]:
    """All but the weights, relative to the folder."""
    found = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    return sorted(file.relative_to(folder) for file in found)


def copy_side_files(name: str | Path, out: Path) -> None:
    """An adapter's folder has those of its base, and perhaps a tokenizer of its own."""
    folder = local_folder(name)
    base = adapted_from(name)
    files = side_files(folder, _TOKENIZER) if base else side_files(folder)
    if base:
        copy_side_files(base, out)
        for file in side_files(out, _TOKENIZER) if files else ():
            (out / file).unlink()
    _copy(folder, files, out)


def copy_tokenizer(folder: Path, out: Path) -> None:
    """With the licence. A `config.json` would make an adapter's folder look like a whole model."""
    _copy(folder, side_files(folder, (*_TOKENIZER, *_TERMS, "*processor_config.json")), out)


def set_precision(folder: Path, dtype: torch.dtype | None) -> None:
    """In the config, under whichever name it has, and in those of the model's parts."""

    def changed(fields: dict[str, Any]) -> dict[str, Any]:
        names = {"dtype", "torch_dtype"} & {*fields}
        return fields | dict.fromkeys(names, str(dtype).removeprefix("torch."))

    if dtype:
        config = json.loads((folder / "config.json").read_bytes(), object_hook=changed)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _copy(folder: Path, files: list[Path], out: Path) -> None:
    for file in files:
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / file, out / file)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that `transformers` loads, if there are any."""
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    if not (folder / INDEX).is_file():
        return []
    names = sorted({*json.loads((folder / INDEX).read_bytes())["weight_map"].values()})
    if any(Path(name).name != name for name in names):
        raise InputError(f"{folder / INDEX} names files outside its folder; save the model again")
    return [folder / name for name in names]


def working_files(folder: Path) -> list[Path]:
    """The side files that decide what a model computes: not its card or its licence."""
    notes = side_files(folder, ("README.md", *_TERMS))
    return [file for file in side_files(folder) if file not in notes]


def fingerprint(name: str | Path, files: Callable[[Path], list[Path]] = side_files) -> str:
    """Digest a model's weights and side `files`. One on the hub goes by its commit."""
    if not (folder := Path(name)).is_dir():
        return local_folder(name).name
    weights = sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])
    base = adapted_from(name)
    own = digest_files([*weights, *(folder / file for file in files(folder))])
    return own + (fingerprint(base, files) if base else "")
