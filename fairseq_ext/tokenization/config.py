"""How a model's training text was cut into tokens. The names are those of fairseq's flags."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from fairseq_ext.errors import InputError
from fairseq_ext.flags import check_flags, flag
from fairseq_ext.tokenization.subwords import (
    SENTENCEPIECE,
    TOKENIZER_JSON,
    MergeCodes,
    SentencePieces,
    Subwords,
    TokenizerJson,
)


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    tokenizer: str | None = flag(
        None, "what cut the text into words, before any subwords", choices=("moses", "space")
    )
    moses_no_dash_splits: bool = flag(False, "hyphens were not split off as @-@")
    moses_no_escape: bool = flag(False, "quotes and the like were not escaped as &quot;")
    bpe: str | None = flag(
        None, "what cut it into subwords", choices=("sentencepiece", "subword_nmt", "fastbpe")
    )
    bpe_codes: str | PathLike[str] | None = flag(
        None, "the merges of subword_nmt or fastbpe", metavar="FILE"
    )
    sentencepiece_model: str | PathLike[str] | None = flag(
        None, f"default: the folder's {SENTENCEPIECE}", metavar="FILE"
    )

    def __post_init__(self) -> None:
        check_flags(self)
        if self.bpe_codes and (self.bpe == "sentencepiece" or self.sentencepiece_model):
            raise InputError("--bpe-codes is for subword_nmt or fastbpe, not for sentencepiece")
        if self.bpe in ("subword_nmt", "fastbpe") and not self.bpe_codes:
            raise InputError(f"--bpe {self.bpe} needs --bpe-codes")
        if (self.moses_no_dash_splits or self.moses_no_escape) and self.tokenizer != "moses":
            raise InputError("--moses-no-dash-splits and --moses-no-escape need --tokenizer moses")

    def subwords(self, folder: Path, scheme: str | None) -> Subwords:
        """For a folder whose dictionary has this `subword_scheme`."""
        if self.bpe_codes:
            return MergeCodes(Path(self.bpe_codes))
        model = Path(self.sentencepiece_model or folder / SENTENCEPIECE)
        if self.sentencepiece_model or model.is_file():
            return SentencePieces(model)
        if (folder / TOKENIZER_JSON).is_file():
            return TokenizerJson(folder / TOKENIZER_JSON)
        if scheme == "sentencepiece" or self.bpe:
            raise InputError(f"raw text needs the subword model; copy it to {model}")
        if scheme or not self.tokenizer:
            codes = "--bpe subword_nmt --bpe-codes FILE, and " if scheme else ""
            raise InputError(
                f"{folder} has no {SENTENCEPIECE}; for raw text give {codes}--tokenizer moses or "
                "space, as its training text was cut"
            )
        return Subwords()
