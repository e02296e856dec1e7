"""The chat folder: a Hugging Face model as it came, and the prompts of each split."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq_ext.errors import InputError, newer_format
from fairseq_ext.files.staging import digest_files
from fairseq_ext.hf.conversations import Conversation, read_conversations
from fairseq_ext.hf.pretrained import save_model
from fairseq_ext.hf.template import Template

FORMAT = 1
_MANIFEST, _MODEL, _KWARGS = "chat.json", "model", "chat_template_kwargs"


def is_chat_folder(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


def write_chat_folder(
    path: Path,
    origin: str,
    model: Any,
    tokenizer: Any,
    splits: dict[str, list[Conversation]],
    template_kwargs: dict[str, Any],
) -> None:
    save_model(model, path / _MODEL)
    tokenizer.save_pretrained(path / _MODEL)
    for split, conversations in splits.items():
        lines = "".join(conversation.line() for conversation in conversations)
        (path / f"{split}.jsonl").write_text(lines, "utf-8")
    digest = digest_files(sorted((path / _MODEL).glob("*.safetensors")))
    fields = {"format": FORMAT, "origin": origin, "digest": digest, _KWARGS: template_kwargs}
    (path / _MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")


class ChatFolder:
    def __init__(self, path: Path) -> None:
        if not is_chat_folder(path):
            raise InputError(
                f"{path} is no chat folder; make one with "
                "`fairseq-ext import-hf MODEL --out DATA --train prompts.jsonl`"
            )
        self.path, self.model_path = path, path / _MODEL
        try:
            fields = json.loads((path / _MANIFEST).read_text("utf-8-sig"))
            if (version := fields["format"]) == FORMAT:
                self.origin: str = fields["origin"]
                """The name or folder that the model was imported from."""
                self.digest = bytes.fromhex(fields["digest"])
                """Of its weights. A checkpoint holds it too, and fits no other model."""
                self.template_kwargs = dict(fields.get(_KWARGS, {}))
                """Those of the import's flag, which also hold for other prompts."""
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path / _MANIFEST} is damaged ({error!r}); restore it, or import again"
            ) from None
        if version != FORMAT:
            raise newer_format(path, version, FORMAT)
        if not self.model_path.is_dir():
            raise InputError(f"{self.model_path} is missing; restore it, or import again")

    @cached_property
    def template(self) -> Template:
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
