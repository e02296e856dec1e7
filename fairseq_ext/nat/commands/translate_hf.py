"""The work of `fairseq-ext translate-hf`."""

import logging
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import ClassVar

from fairseq_ext.checkpoints.placement import choose_placement
from fairseq_ext.data.screening import Screening
from fairseq_ext.data.source_text import SPLITS
from fairseq_ext.errors import InputError
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.nat.teacher.distillation import Shard
from fairseq_ext.nat.teacher.text_teacher import TextTeacher

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TranslateHfSettings:
    COMMAND: ClassVar[str] = "translate-hf"

    model: str | Path
    """A name on the hub, or a folder."""
    folder: Path
    _: KW_ONLY
    source_lang: str | None = None
    target_lang: str | None = None
    prefix: str | None = None
    beam: int
    screening: Screening = field(default_factory=Screening)
    cpu: bool = False
    fp16: bool = False
    bf16: bool = False
    max_tokens: int = 1024
    num_shards: int = 1
    shard_id: int = 0


def translate_splits(settings: TranslateHfSettings) -> None:
    """Translate each split of a folder of text with a Hugging Face model, unless that is done."""
    shard = Shard(settings.shard_id, settings.num_shards)
    translator = EncoderDecoder(
        str(settings.model), settings.source_lang, settings.target_lang, settings.prefix
    )
    source_lang = translator.direction.source_lang
    target_lang = translator.direction.target_lang
    folder = settings.folder
    splits = [split for split in SPLITS if (folder / f"{split}.{source_lang}").is_file()]
    if not splits:
        raise InputError(
            f"{folder} has no train.{source_lang}; make it with `fairseq-ext split-text`"
        )

    placement = choose_placement(settings.cpu, settings.fp16, settings.bf16)
    translator.model.to(placement.device, placement.dtype)
    teacher = TextTeacher(translator, settings.beam, settings.max_tokens)
    for split in reversed(splits):  # The small ones first, so that a bad teacher shows early.
        source = folder / f"{split}.{source_lang}"
        target = folder / f"{split}.{target_lang}"
        if target.exists():
            logger.info("%s is there already; remove it to translate again", target)
        else:
            teacher.translate_file(source, target, shard, settings.screening)
