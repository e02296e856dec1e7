"""The work of `fairseq-ext distill`."""

import math
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import ClassVar

from fairseq_ext.checkpoints.placement import choose_placement
from fairseq_ext.data.decoded import read_decoded
from fairseq_ext.data.folder import EXTRA, PreparedFolder
from fairseq_ext.data.screening import Screening
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import digest_files
from fairseq_ext.nat.teacher.distillation import Shard, distill
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.search import teacher_search
from fairseq_ext.runtime.batching import System


@dataclass(frozen=True)
class DistillSettings:
    COMMAND: ClassVar[str] = "distill"

    folder: Path
    _: KW_ONLY
    source_lang: str | None = None
    target_lang: str | None = None
    teacher: list[Path] = field(default_factory=list)
    """Several make an ensemble."""
    teacher_dict: Path | None = None
    decoded: Path | None = field(default=None, metadata={"flag": "--from"})
    """Translations that were made elsewhere, in place of a teacher."""
    extra_from: Path | None = None
    format: str = "auto"
    trust_order: bool = False
    beam: int
    lenpen: float = 1.0
    ctranslate2: str | None = None
    screening: Screening = field(default_factory=Screening)
    cpu: bool = False
    fp16: bool = False
    bf16: bool = False
    max_tokens: int = 4096
    num_shards: int = 1
    shard_id: int = 0


def distill_folder(settings: DistillSettings) -> None:
    """Add a teacher's translations of the training sources to a prepared folder."""
    shard = Shard(settings.shard_id, settings.num_shards)
    if not math.isfinite(settings.lenpen):
        raise InputError(f"--lenpen must be a number, got {settings.lenpen}")
    if settings.extra_from and not settings.decoded:
        raise InputError("--extra-from goes with --from; a --teacher translates the extra text too")
    folder = PreparedFolder(settings.folder, settings.source_lang, settings.target_lang)
    if settings.decoded:
        _store_translations(folder, settings.decoded, settings)
        return
    search = _build_search(folder, settings)
    origin = _describe_origin(settings, search)
    distill(folder, search, settings.max_tokens, origin, shard, settings.screening)


def _store_translations(folder: PreparedFolder, decoded: Path, settings: DistillSettings) -> None:
    """Store the translations of --from and --extra-from, once both have passed their checks."""
    files = {"train": decoded}
    has_extra_text = EXTRA in folder.splits()
    if settings.extra_from:
        if not has_extra_text:
            raise InputError(f"{folder.path} has no extra text; that comes from `prepare --extra`")
        files[EXTRA] = settings.extra_from
    elif has_extra_text and not folder.distilled_origin(EXTRA):
        raise InputError(f"{folder.path} has extra text too; give its translations in --extra-from")

    translations = {}
    for split, file in files.items():
        translations[split] = read_decoded(
            folder, split, file, settings.format, settings.screening, settings.trust_order
        )
    for split, file in files.items():
        folder.store_distilled(split, translations[split], f"text from {file.name}")


def _build_search(folder: PreparedFolder, settings: DistillSettings) -> System:
    if settings.ctranslate2 not in (None, "auto"):
        if len(settings.teacher) > 1:
            raise InputError("CTranslate2 runs no ensemble; give one --teacher, or leave it out")
        if settings.fp16 or settings.bf16:
            raise InputError("--ctranslate2 names its own precision; leave out --fp16 and --bf16")
    teachers = [load_teacher(path, folder, settings.teacher_dict) for path in settings.teacher]
    placement = choose_placement(settings.cpu, settings.fp16, settings.bf16)
    return teacher_search(teachers, placement, settings.ctranslate2, settings.beam, settings.lenpen)


def _describe_origin(settings: DistillSettings, search: System) -> str:
    """Name the teachers and their search, as the folder's manifest keeps them."""
    parts = [f"teacher {path.name} (sha256 {digest_files([path])})" for path in settings.teacher]
    parts.append(f"beam {settings.beam}")
    if settings.lenpen != 1:
        parts.append(f"lenpen {settings.lenpen}")
    if search.engine:
        parts.append(search.engine)
    return ", ".join(parts)
