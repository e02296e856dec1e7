"""The settings of `make-student`, which all its stages read."""

from dataclasses import dataclass, field
from pathlib import Path

from fairseq_ext.data.screening import Screening
from fairseq_ext.tokenization.tokenizer import TokenizerConfig


@dataclass(frozen=True, kw_only=True)
class MakeStudentSettings:
    """The arguments of `fairseq-ext make-student`."""

    teacher: str
    """A name on the hub, a folder or a fairseq checkpoint."""
    text: Path
    out: Path
    source_lang: str | None = None
    target_lang: str | None = None
    max_update: int | None = None
    beam: int = 4
    vocab_size: int | None = None
    by_text: bool = False
    prefix: str | None = None
    train_flags: list[str] = field(default_factory=list)
    join_lines: bool | None = None
    screening: Screening = field(default_factory=Screening)
    cpu: bool = False
    fp16: bool = False
    fp32: bool = False
    teacher_dict: Path | None = None
    tokenizer_config: TokenizerConfig = field(default_factory=TokenizerConfig)
    user_dir: Path | None = None
