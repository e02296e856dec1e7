"""How an adapter names the model that it belongs to, without a path of the machine that made it.

A model of the hub goes by its name. For any other, the adapter names the chat folder's copy, by a
relative path, and holds that copy's digest in a file of its own.
"""

import json
from pathlib import Path

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require

_DIGEST_FILE = "base_model.sha256"


def base_name(origin: str, copy: Path) -> str:
    """Name a model that was imported from `origin`, and whose files are now in `copy` too."""
    if not Path(origin).is_absolute():
        return origin
    copy = copy.resolve()
    chat_folder = copy.parent
    start = Path.cwd() if copy.is_relative_to(Path.cwd()) else chat_folder.parent
    # Without the dot, a machine that lacks the folder would take it for a name on the hub.
    return f"./{copy.relative_to(start).as_posix()}"


def write_base_digest(adapter: Path, digest: str) -> None:
    (adapter / _DIGEST_FILE).write_text(f"{digest}\n", "utf-8")


def find_base_model(name: str | Path) -> str | None:
    """Return the model that an adapter's folder belongs to, or None if `name` is no adapter."""
    adapter = Path(name)
    if not (adapter / "adapter_config.json").is_file():
        return None
    config = require("peft", "hf").PeftConfig.from_pretrained(str(name))
    base = config.base_model_name_or_path
    if not base:
        return None
    if base.startswith("./") and (adapter / _DIGEST_FILE).is_file():
        return _find_copy(name, base)
    return base


def _find_copy(name: str | Path, base: str) -> str:
    """Follow an adapter's relative path, from the working folder or from one above the adapter."""
    adapter = Path(name).resolve()
    digest = (adapter / _DIGEST_FILE).read_text("utf-8").strip()
    for start in (Path.cwd(), *adapter.parents):
        if _could_be_base(start / base, digest):
            return str(start / base)
    # A folder that holds both the adapter and the chat folder may have been renamed.
    copy = Path(base)
    beside = adapter.parent / copy.parent.name / copy.name
    if _read_digest(beside) == digest:
        return str(beside)
    raise InputError(
        f"found no {base} that the adapter {name} was trained from; put the original model's name "
        "or folder in its adapter_config.json, as base_model_name_or_path"
    )


def _could_be_base(folder: Path, digest: str) -> bool:
    """Whether a folder holds a model that is not known to have another digest.

    Only a chat folder's copy has a digest to compare. Another folder is the user's choice.
    """
    if not (folder / "config.json").is_file():
        return False
    return _read_digest(folder) in (None, digest)


def _read_digest(folder: Path) -> str | None:
    """Read the digest of a model's folder, if it is a chat folder's copy."""
    manifest = folder.parent / "chat.json"
    if not manifest.is_file():
        return None
    return json.loads(manifest.read_bytes()).get("digest")
