"""The work of `fairseq-ext split-text`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import ClassVar

from fairseq_ext.data.source_text import split_text
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder
from fairseq_ext.files.text import find_text
from fairseq_ext.tokenization.languages import LANGUAGE_CODE


@dataclass(frozen=True)
class SplitTextSettings:
    COMMAND: ClassVar[str] = "split-text"

    text: Path
    _: KW_ONLY
    source_lang: str
    join_lines: bool | None = None
    out: Path


def split_into_folder(settings: SplitTextSettings) -> None:
    """Cut running text into sentences, and write the three splits to a new folder."""
    if not LANGUAGE_CODE.fullmatch(settings.source_lang):
        raise InputError("-s must hold only letters, digits, _ and inner hyphens")
    with new_folder(settings.out) as draft:
        text = find_text(settings.text)
        split_text(text, settings.source_lang, draft, join_lines=settings.join_lines)
