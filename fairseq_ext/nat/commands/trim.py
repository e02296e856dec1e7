"""The work of `fairseq-ext trim`."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import ClassVar

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.nat.teacher.trimming import trim_vocabulary
from fairseq_ext.tokenization.tokenizer import TokenizerConfig


@dataclass(frozen=True)
class TrimSettings:
    COMMAND: ClassVar[str] = "trim"

    folder: Path
    _: KW_ONLY
    source_lang: str | None = None
    target_lang: str | None = None
    teacher: Path
    teacher_dict: Path | None = None
    tokenizer_config: TokenizerConfig = field(default_factory=TokenizerConfig)
    vocab_size: int
    out: Path


def trim_folder(settings: TrimSettings) -> None:
    """Write a distilled folder and its teacher anew, with a smaller vocabulary."""
    trim_vocabulary(
        PreparedFolder(settings.folder, settings.source_lang, settings.target_lang),
        settings.teacher,
        settings.teacher_dict,
        settings.tokenizer_config,
        settings.vocab_size,
        settings.out,
    )
