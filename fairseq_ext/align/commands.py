"""The work of `fairseq-ext align`."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import ClassVar

from fairseq_ext.align.aligners import Aligner
from fairseq_ext.align.folder import align_folder
from fairseq_ext.data.folder import PreparedFolder


@dataclass(frozen=True)
class AlignSettings:
    COMMAND: ClassVar[str] = "align"

    folder: Path
    _: KW_ONLY
    source_lang: str | None = None
    target_lang: str | None = None
    aligner: str = "auto"
    targets: str = "auto"
    links: Path | None = field(default=None, metadata={"flag": "--from"})
    trust_order: bool = False


def add_fertilities(settings: AlignSettings) -> None:
    """Align the pairs of a prepared folder, and store their fertilities in it."""
    folder = PreparedFolder(settings.folder, settings.source_lang, settings.target_lang)
    aligner = Aligner(settings.aligner)
    align_folder(folder, aligner, settings.targets, settings.links, settings.trust_order)
