"""The work of `fairseq-ext prepare`."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import ClassVar

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.new_vocabulary import VocabularyOptions
from fairseq_ext.data.prepare import RawCorpus, prepare
from fairseq_ext.data.screening import Screening
from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag_of
from fairseq_ext.nat.teacher.loading import teacher_vocabularies
from fairseq_ext.tokenization.tokenizer import TokenizerConfig

VOCAB_SIZE = 8000
"""The subwords that are learnt, by default."""


@dataclass(frozen=True, kw_only=True)
class PrepareSettings:
    COMMAND: ClassVar[str] = "prepare"

    text: Path | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    train: str | Path | None = None
    """The name of the split's two files, without their languages. So are the next two."""
    valid: str | Path | None = None
    test: str | Path | None = None
    extra: Path | None = None
    distilled: bool = False
    teacher: Path | None = None
    teacher_dict: Path | None = None
    tokenizer_config: TokenizerConfig = field(default_factory=TokenizerConfig)
    join_lines: bool | None = None
    sentencepiece: Path | None = None
    dictionary: Path | None = field(default=None, metadata={"flag": "--dict"})
    separate_dictionaries: bool = False
    vocab_size: int | None = None
    out: Path
    screening: Screening = field(default_factory=Screening)
    trust_order: bool = False


def prepare_folder(settings: PrepareSettings) -> None:
    """Encode raw parallel text, or source text alone, into a new prepared folder."""
    corpus = _choose_corpus(settings)
    vocabulary = VocabularyOptions(
        settings.sentencepiece,
        settings.dictionary,
        settings.vocab_size or VOCAB_SIZE,
        settings.separate_dictionaries,
    )
    if settings.teacher:
        if settings.sentencepiece or settings.dictionary or settings.separate_dictionaries:
            raise InputError("--teacher brings its own subwords and dictionaries; give no others")
        vocabularies = teacher_vocabularies(
            Checkpoint(settings.teacher),
            settings.source_lang,
            settings.target_lang,
            settings.teacher_dict,
        )
        vocabulary.teacher = vocabularies
        vocabulary.config = settings.tokenizer_config
        languages = (vocabularies.source_lang, vocabularies.target_lang)
    else:
        languages = _languages_without_teacher(settings)
    prepare(languages, corpus, vocabulary, settings.out)


def flags_describing_teacher(config: TokenizerConfig, teacher_dict: Path | None) -> list[str]:
    """List those flags in use that make sense only with a teacher's fairseq checkpoint."""
    flags = _changed_flags(config)
    if teacher_dict:
        flags.append("--teacher-dict")
    return flags


def _changed_flags(settings: TokenizerConfig | Screening) -> list[str]:
    """List the flags of the fields that differ from their defaults."""
    flags = []
    for option in fields(settings):
        if getattr(settings, option.name) != option.default:
            flags.append(flag_of(option.name))
    return flags


def _choose_corpus(settings: PrepareSettings) -> RawCorpus:
    splits = {"train": settings.train, "valid": settings.valid, "test": settings.test}
    prefixes = {split: str(prefix) for split, prefix in splits.items() if prefix}
    if settings.text and (prefixes or settings.distilled):
        raise InputError("--text makes its own splits; leave out --valid, --test and --distilled")
    if settings.join_lines is not None and not settings.text:
        raise InputError("--join-lines and --no-join-lines are for --text; pairs keep their lines")
    screening_flags = _changed_flags(settings.screening)
    if screening_flags and not settings.distilled:
        raise InputError(
            f"{screening_flags[0]} goes with --distilled; references are never dropped"
        )
    return RawCorpus(
        prefixes=prefixes,
        text=settings.text,
        extra=settings.extra,
        screening=settings.screening if settings.distilled else None,
        trust_order=settings.trust_order,
        join_lines=settings.join_lines,
    )


def _languages_without_teacher(settings: PrepareSettings) -> tuple[str, str]:
    """Return the source and target language, and refuse the settings that need a teacher."""
    flags = flags_describing_teacher(settings.tokenizer_config, settings.teacher_dict)
    if flags:
        raise InputError(f"{flags[0]} describes a --teacher, and none is given")
    if not (settings.source_lang and settings.target_lang):
        raise InputError("give the two languages in -s and -t")
    if settings.text and not settings.dictionary:
        raise InputError(
            "--text has no targets to learn subwords from; give the --teacher, or for one that "
            "teaches by its text alone, begin with `fairseq-ext split-text`"
        )
    return settings.source_lang, settings.target_lang
