"""The arguments of `fairseq-ext cure`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairseq_ext.generate.generation import ANSWER_LENGTH


@dataclass(frozen=True, kw_only=True)
class CureSettings:
    model: str
    """A name on the hub, or a folder."""
    prompts: Path
    out: Path
    test: Path | None = None
    sentences: Path | None = None
    max_update: int = 124
    continuation_length: int = ANSWER_LENGTH
    train_flags: list[str] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    cpu: bool = False
    fp16: bool = False
    bf16: bool = False
    user_dir: Path | None = None
