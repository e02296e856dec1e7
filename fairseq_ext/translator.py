"""`Translator`, which loads an export or a checkpoint."""

from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.runtime.forking import delaying_forks
from fairseq_ext.runtime.onnx.exported import load_export
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.translator import TextTranslator
from fairseq_ext.tokenization.config import TokenizerConfig

if TYPE_CHECKING:
    import torch

_Path = str | PathLike[str]


class Translator(TextTranslator):
    """Translates with an exported model, or with a `nat_fertility` checkpoint.

    Args:
        folder: one from `fairseq-ext export`. With `path`, one that holds `sentencepiece.model`,
            and `dict.txt` or each language's `dict.LANG.txt`.
        path: the student's checkpoint. It and the four arguments below need PyTorch and fairseq.
        teacher: a stock Transformer's checkpoint, for noisy parallel decoding and `verify`.
        teacher_dict: its dictionary, if that is neither beside it nor in its data folder.
        device: where a checkpoint runs.
        dtype: a checkpoint's precision; by default `torch.float32`.
        split: whether a line may hold several sentences. `False` is `--no-split`.
        decoding: flags of `fairseq-generate`, such as `verify=3` or `npd_samples=10`. They
            override an export's own settings. A checkpoint also takes those that say how its text
            was cut, such as `tokenizer="moses"` and `bpe_codes="codes"`, in place of
            `sentencepiece.model`.
    """

    @delaying_forks
    def __init__(
        self,
        folder: _Path,
        path: _Path | None = None,
        *,
        teacher: _Path | None = None,
        teacher_dict: _Path | None = None,
        device: "str | torch.device" = "cpu",
        dtype: "torch.dtype | None" = None,
        split: bool = True,
        **decoding: Any,
    ) -> None:
        names = [option.name for option in fields(TokenizerConfig) if option.name in decoding]
        tokenizer_config = TokenizerConfig(**{name: decoding.pop(name) for name in names})
        if path is not None:
            paths = (Path(given) if given else None for given in (teacher, teacher_dict))
            settings = device, dtype, Decoding(**decoding), tokenizer_config
            load = require("fairseq_ext.nat.engines.loading").load_search
            tokenizer, search = load(Path(folder), Path(path), *paths, *settings)
        elif teacher or teacher_dict:
            raise InputError(
                "--teacher goes with the --path of a checkpoint; an exported model has the teacher "
                "that it was exported with"
            )
        elif tokenizer_config != TokenizerConfig():
            raise InputError(
                "an exported model cuts text as it was told at its export; give --tokenizer, --bpe "
                "and their like to `fairseq-ext export`"
            )
        elif str(device) != "cpu" or str(dtype) not in ("None", "torch.float32"):
            raise InputError(
                "an exported model runs on the CPU, in the --precision that it was exported with; "
                "for another device or --fp16, give the --path of a checkpoint"
            )
        else:
            tokenizer, search = load_export(Path(folder), decoding)
        super().__init__(tokenizer, search, split)
