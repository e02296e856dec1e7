"""The chat folder: a Hugging Face model as it came, and the prompts of each split."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq_ext.chat_logs.conversations import Conversation, read_conversations
from fairseq_ext.errors import InputError, newer_format
from fairseq_ext.files.staging import digest_files
from fairseq_ext.hf.adapter_base import adapted_from
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.hf.model_files import copy_side_files, local_folder, side_files, working_files
from fairseq_ext.hf.weights import copy_weights

FORMAT = 1
_MANIFEST = "chat.json"
_MODEL = "model"
_KWARGS = "chat_template_kwargs"


def is_chat_folder(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


def write_chat_folder(
    path: Path,
    name: str,
    model: Any,
    splits: dict[str, list[Conversation]],
    template_kwargs: dict[str, Any],
) -> None:
    """`model` is what `name` loads as."""
    (own := path / _MODEL).mkdir()
    copy_side_files(name, own)
    copy_weights(model, None if adapted_from(name) else local_folder(name), own)
    for split, conversations in splits.items():
        lines = "".join(conversation.line() for conversation in conversations)
        (path / f"{split}.jsonl").write_text(lines, "utf-8")
    fields = {
        "format": FORMAT,
        "origin": str(Path(name).resolve()) if Path(name).is_dir() else name,
        "digest": _digest_weights(own),
        "files": _digest_others(own),
        _KWARGS: template_kwargs,
    }
    (path / _MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")


def _digest_weights(model: Path) -> str:
    return digest_files(sorted(model.glob("*.safetensors")))


def _digest_others(model: Path) -> dict[str, str]:
    return {file.as_posix(): digest_files([model / file]) for file in side_files(model)}


class ChatFolder:
    def __init__(self, path: Path) -> None:
        if not is_chat_folder(path):
            raise InputError(
                f"{path} is no chat folder; make one with "
                "`fairseq-ext import-hf MODEL --out DATA --train prompts.jsonl`"
            )
        self.path = path
        self.model_path = path / _MODEL
        try:
            fields = json.loads((path / _MANIFEST).read_text("utf-8-sig"))
            if (version := fields["format"]) == FORMAT:
                self.origin: str = fields["origin"]
                """The name or folder that the model was imported from."""
                self.digest = bytes.fromhex(fields["digest"])
                """Of its weights. A checkpoint holds it too, and fits no other model."""
                self.template_kwargs = dict(fields.get(_KWARGS, {}))
                """Those of the import's flag, which also hold for other prompts."""
                self._files = dict(fields.get("files", {}))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path / _MANIFEST} is damaged ({error!r}); restore it, or import again"
            ) from None
        if version != FORMAT:
            raise newer_format(path, version, FORMAT)
        if not self.model_path.is_dir():
            raise InputError(f"{self.model_path} is missing; restore it, or import again")

    def working_digest(self) -> str:
        """Digest all that decides what the model computes."""
        files = [self.model_path / file for file in working_files(self.model_path)]
        return self.digest.hex() + digest_files(files)

    def check_model(self) -> None:
        self._check_files()
        if _digest_weights(self.model_path) != self.digest.hex():
            raise InputError(
                f"the weights in {self.model_path} are not those that were imported; restore them, "
                "or import again"
            )

    def _check_files(self) -> None:
        """If the manifest lists no files, the folder must at least have a tokenizer."""
        found = _digest_others(self.model_path)
        wanted = self._files or {"tokenizer_config.json": None} | found
        if wrong := sorted(name for name, _ in {*wanted.items()} ^ {*found.items()}):
            raise InputError(
                f"{self.model_path / wrong[0]} is missing, or not as it was imported; restore the "
                "folder, or make your change in the original and import again"
            )

    @cached_property
    def template(self) -> Template:
        self._check_files()
        return Template.load(self.model_path)

    def has(self, split: str) -> bool:
        return (self.path / f"{split}.jsonl").is_file()

    def conversations(
        self, split: str, template_kwargs: dict[str, Any] | None = None
    ) -> list[Conversation]:
        if not self.has(split):
            found = ", ".join(sorted(file.stem for file in self.path.glob("*.jsonl"))) or "none"
            raise InputError(f"{self.path} has no split named '{split}'; it has {found}")
        return read_conversations(self.path / f"{split}.jsonl", template_kwargs)
