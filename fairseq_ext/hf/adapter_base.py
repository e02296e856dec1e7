"""How an adapter names the model that it belongs to, without a path of the machine that made it.

A model of the hub goes by its name. For any other, the adapter names the chat folder's copy, by a
relative path, and holds that copy's digest in a file of its own.
"""

import json
from pathlib import Path

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require

_DIGEST = "base_model.sha256"


def base_name(origin: str, copy: Path) -> str:
    """Name a model that was imported from `origin`, and whose files are now in `copy` too."""
    if not Path(origin).is_absolute():
        return origin
    copy = copy.resolve()
    start = Path.cwd() if copy.is_relative_to(Path.cwd()) else copy.parent.parent
    # Without the dot, a machine that lacks the folder would take it for a name on the hub.
    return f"./{copy.relative_to(start).as_posix()}"


def write_base_digest(adapter: Path, digest: str) -> None:
    (adapter / _DIGEST).write_text(f"{digest}\n", "utf-8")


def adapted_from(name: str | Path) -> str | None:
    """The model that an adapter's folder belongs to, or None if `name` is no adapter."""
    adapter = Path(name)
    if not (adapter / "adapter_config.json").is_file():
        return None
    base = require("peft", "hf").PeftConfig.from_pretrained(str(name)).base_model_name_or_path
    if not (base and base.startswith("./") and (adapter / _DIGEST).is_file()):
        return base
    digest = (adapter / _DIGEST).read_text("utf-8").strip()
    for start in (Path.cwd(), *adapter.resolve().parents):
        if _is_the_base(start / base, digest):
            return str(start / base)
    # A folder that holds both the adapter and the chat folder may have been renamed.
    beside = adapter.resolve().parent.joinpath(*Path(base).parts[-2:])
    if _digest_of(beside) == digest:
        return str(beside)
    raise InputError(
        f"found no {base} that the adapter {name} was trained from; put the original model's name "
        "or folder in its adapter_config.json, as base_model_name_or_path"
    )


def _is_the_base(folder: Path, digest: str) -> bool:
    """Only a chat folder's copy has a digest to compare. Another folder is the user's choice."""
    return (folder / "config.json").is_file() and _digest_of(folder) in (None, digest)


def _digest_of(folder: Path) -> str | None:
    """Read the digest of a chat folder's copy of its model."""
    manifest = folder.parent / "chat.json"
    return json.loads(manifest.read_bytes()).get("digest") if manifest.is_file() else None
