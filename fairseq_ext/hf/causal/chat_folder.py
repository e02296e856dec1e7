"""The chat folder: a Hugging Face model as it came, and the prompts of each split."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.chat_logs.conversations import Conversation, read_conversations
from fairseq_ext.errors import InputError, newer_format
from fairseq_ext.files.staging import digest_files
from fairseq_ext.hf.adapter_base import find_base_model
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.hf.model_files import copy_side_files, local_folder, side_files, working_files
from fairseq_ext.hf.pretrained import Network
from fairseq_ext.hf.weights import copy_weights

FORMAT = 1
_MANIFEST = "chat.json"
_MODEL_FOLDER = "model"


class _Manifest(NamedTuple):
    """What `chat.json` holds beside its format. The fields are its keys."""

    origin: str
    digest: bytes
    files: dict[str, str]
    """The digest of each side file. A stored folder may list none."""
    chat_template_kwargs: dict[str, Any]


def is_chat_folder(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


def write_chat_folder(
    path: Path,
    name: str,
    network: Network,
    splits: dict[str, list[Conversation]],
    template_kwargs: dict[str, Any],
) -> None:
    """Fill an empty folder with the files of the model `name`, which was loaded as `network`."""
    model_path = path / _MODEL_FOLDER
    model_path.mkdir()
    copy_side_files(name, model_path)
    is_adapter = find_base_model(name) is not None
    original = None if is_adapter else local_folder(name)
    copy_weights(network, original, model_path)

    for split, conversations in splits.items():
        lines = "".join(conversation.json_line() for conversation in conversations)
        (path / f"{split}.jsonl").write_text(lines, "utf-8")

    fields = {
        "format": FORMAT,
        "origin": str(Path(name).resolve()) if Path(name).is_dir() else name,
        "digest": _digest_weights(model_path),
        "files": _digest_side_files(model_path),
        "chat_template_kwargs": template_kwargs,
    }
    (path / _MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")


def _read_manifest(folder: Path) -> _Manifest:
    file = folder / _MANIFEST
    try:
        fields = json.loads(file.read_text("utf-8-sig"))
        version = fields["format"]
        if version == FORMAT:
            return _Manifest(
                origin=fields["origin"],
                digest=bytes.fromhex(fields["digest"]),
                chat_template_kwargs=dict(fields.get("chat_template_kwargs", {})),
                files=dict(fields.get("files", {})),
            )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error!r}); restore it, or import again") from None
    raise newer_format(folder, version, FORMAT)


def _digest_weights(model_path: Path) -> str:
    return digest_files(sorted(model_path.glob("*.safetensors")))


def _digest_side_files(model_path: Path) -> dict[str, str]:
    return {file.as_posix(): digest_files([model_path / file]) for file in side_files(model_path)}


class ChatFolder:
    """A chat folder that `import-hf` has written. The model's files are checked before use."""

    def __init__(self, path: Path) -> None:
        if not is_chat_folder(path):
            raise InputError(
                f"{path} is no chat folder; make one with "
                "`fairseq-ext import-hf MODEL --out DATA --train prompts.jsonl`"
            )
        manifest = _read_manifest(path)
        self.path = path
        self.model_path = path / _MODEL_FOLDER
        self.origin = manifest.origin
        """The name or folder that the model was imported from."""
        self.digest = manifest.digest
        """The digest of its weights. A checkpoint holds it too, and fits no other model."""
        self.template_kwargs = manifest.chat_template_kwargs
        """The import's --chat-template-kwargs, which also hold for other prompts."""
        self._file_digests = manifest.files
        if not self.model_path.is_dir():
            raise InputError(f"{self.model_path} is missing; restore it, or import again")

    def working_digest(self) -> str:
        """Digest all that decides what the model computes."""
        files = [self.model_path / file for file in working_files(self.model_path)]
        return self.digest.hex() + digest_files(files)

    def check_model(self) -> None:
        """Refuse a model whose weights or other files have changed since it was imported."""
        self._check_side_files()
        if _digest_weights(self.model_path) != self.digest.hex():
            raise InputError(
                f"the weights in {self.model_path} are not those that were imported; restore them, "
                "or import again"
            )

    def _check_side_files(self) -> None:
        found = _digest_side_files(self.model_path)
        expected = self._file_digests
        wrong = []
        if expected:
            names = found.keys() | expected.keys()
            wrong = [name for name in names if found.get(name) != expected.get(name)]
        elif "tokenizer_config.json" not in found:
            # If the manifest lists no files, the folder must at least have a tokenizer.
            wrong = ["tokenizer_config.json"]
        if wrong:
            raise InputError(
                f"{self.model_path / min(wrong)} is missing, or not as it was imported; restore "
                "the folder, or make your change in the original and import again"
            )

    @cached_property
    def template(self) -> Template:
        self._check_side_files()
        return Template.load(self.model_path)

    def has_split(self, split: str) -> bool:
        return (self.path / f"{split}.jsonl").is_file()

    def conversations(
        self, split: str, template_kwargs: dict[str, Any] | None = None
    ) -> list[Conversation]:
        """Read a split's prompts and answers. The `template_kwargs` win over those of a line."""
        if not self.has_split(split):
            splits = sorted(file.stem for file in self.path.glob("*.jsonl"))
            listed = ", ".join(splits) or "none"
            raise InputError(f"{self.path} has no split named '{split}'; it has {listed}")
        return read_conversations(self.path / f"{split}.jsonl", template_kwargs)
