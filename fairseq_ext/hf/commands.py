"""The work of `fairseq-ext import-hf` and `fairseq-ext export-hf`."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch

from fairseq_ext.chat_logs.records import has_log_name
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import find_text
from fairseq_ext.hf.causal import wrapping
from fairseq_ext.hf.causal.chat_folder import ChatFolder, is_chat_folder
from fairseq_ext.hf.gpt2 import conversion
from fairseq_ext.hf.pretrained import is_translator, load_config
from fairseq_ext.hf.translators.conversion import import_translator
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder


@dataclass(frozen=True)
class ImportHfSettings:
    COMMAND: ClassVar[str] = "import-hf"

    model: str | Path
    """A name on the hub, or a folder."""
    _: KW_ONLY
    source_lang: str | None = None
    target_lang: str | None = None
    out: Path
    train: Path | None = None
    valid: Path | None = None
    test: Path | None = None
    running_text: bool | None = None
    """Unless it is true, the files hold prompts. None says that the user has not chosen."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ExportHfSettings:
    COMMAND: ClassVar[str] = "export-hf"

    folder: Path
    _: KW_ONLY
    path: Path
    out: Path
    adapter: bool = False
    dtype: str | None = None


def import_hf_model(settings: ImportHfSettings) -> None:
    """Make a teacher of a translator, or a folder to train on of a causal language model."""
    name = str(settings.model)
    paths = {"train": settings.train, "valid": settings.valid, "test": settings.test}
    files = {split: find_text(path) for split, path in paths.items() if path}
    config = load_config(name)

    if is_translator(config):
        if files or settings.running_text or settings.chat_template_kwargs:
            raise InputError(
                f"'{name}' has an encoder, so it is imported as a teacher, which takes no "
                "text; give that to `fairseq-ext prepare --teacher` afterwards"
            )
        translator = EncoderDecoder(name, settings.source_lang, settings.target_lang)
        import_translator(translator, settings.out)
        return

    if settings.source_lang or settings.target_lang:
        raise InputError(f"-s and -t are for translators, and '{name}' is none")
    can_convert = config.model_type == "gpt2" and not settings.chat_template_kwargs
    if can_convert and settings.running_text is None:
        _check_is_meant_for_prompts(name, list(files.values()))
    if settings.running_text:
        if not can_convert:
            raise InputError("--running-text needs a GPT-2, and takes no --chat-template-kwargs")
        conversion.import_model(name, files, settings.out)
    else:
        wrapping.import_model(name, files, settings.out, settings.chat_template_kwargs)


def _check_is_meant_for_prompts(name: str, files: list[Path]) -> None:
    """Refuse to make a chat folder of a GPT-2 whose user may want it converted for running text.

    Any text reads as one prompt a line, so nothing later would show that mistake.
    """
    if files and all(has_log_name(file) for file in files):
        return
    raise InputError(
        f"'{name}' is a GPT-2, which can be imported in two ways; give --running-text for a "
        "fairseq language model that learns running text, or --no-running-text for a chat folder "
        "of prompts"
    )


def export_hf_model(settings: ExportHfSettings) -> None:
    """Write a checkpoint of an imported model, or its adapter, as transformers loads it."""
    folder = settings.folder
    if settings.adapter:
        if settings.dtype:
            raise InputError("an adapter is small, and stays in float32; leave out --dtype")
        if not is_chat_folder(folder):
            raise InputError(f"{folder} is no chat folder, so its models have no adapter")
        wrapping.export_adapter(ChatFolder(folder), settings.path, settings.out)
        return

    dtype = getattr(torch, settings.dtype) if settings.dtype else None
    if is_chat_folder(folder):
        wrapping.export_model(ChatFolder(folder), settings.path, settings.out, dtype)
    else:
        conversion.export_model(TextFolder(folder), settings.path, settings.out, dtype)
