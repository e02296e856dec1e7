"""`--eval-bleu`: the same BLEU as that of `evaluate-mt`."""

import logging
from collections.abc import Iterable
from typing import Protocol

from fairseq.tasks.translation import TranslationConfig
from sacrebleu.metrics import BLEUScore
from torch import Tensor

from fairseq_ext.bleu import build_bleu, is_tokenized, is_unspaced
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.files.display import printable
from fairseq_ext.training.criterion import Sample

logger = logging.getLogger(__name__)

_DETECTED_SCHEMES = (None, "@@ ", "@@", "subword_nmt", "sentencepiece")
"""Values of --eval-bleu-remove-bpe that give way to the folder's own way of joining subwords.
Recipes pass the bare flag, which means `@@`, whatever the data has."""
_TOKENIZERS_THAT_NEED_SPACES = ("13a", "intl", "none")


class Detokenizer(Protocol):
    """What fairseq builds for --eval-bleu-detok."""

    def decode(self, text: str, /) -> str: ...


class ValidationBleu:
    """BLEU on joined subwords, against the original references where the batch has them."""

    def __init__(
        self, cfg: TranslationConfig, vocabularies: Vocabularies, detokenizer: Detokenizer | None
    ) -> None:
        self._print_samples = cfg.eval_bleu_print_samples
        self._vocabularies = vocabularies
        self._detokenizer = detokenizer
        self._scheme = None
        if cfg.eval_bleu_remove_bpe not in _DETECTED_SCHEMES:
            self._scheme = cfg.eval_bleu_remove_bpe
        tokenizer = "none" if cfg.eval_tokenized_bleu else str(cfg.eval_bleu_tokenizer)
        self._bleu = build_bleu(tokenizer, vocabularies.target_lang)
        self._is_first_batch = True

    def __call__(self, outputs: list[Tensor], sample: Sample) -> BLEUScore:
        """Score a batch's translations, which are one row of tokens for each sentence."""
        hypotheses = self._join_subwords(outputs, unknown="<unk>")
        references = sample.get("references")
        if not references:  # Unknown words are named apart here, so that they match nothing.
            references = self._join_subwords(sample["target"], unknown="UNKNOWN")
        if self._detokenizer is not None:
            hypotheses = [self._detokenizer.decode(text) for text in hypotheses]
            references = [self._detokenizer.decode(text) for text in references]

        if self._print_samples:
            logger.info("example hypothesis: %s", printable(hypotheses[0]))
            logger.info("example reference: %s", printable(references[0]))
        if self._is_first_batch:
            self._is_first_batch = False
            self._check_tokenizer(references)
        return self._bleu.corpus_score(hypotheses, [references])

    def _join_subwords(self, rows: Iterable[Tensor], unknown: str) -> list[str]:
        return [self._vocabularies.target_text(row.tolist(), self._scheme, unknown) for row in rows]

    def _check_tokenizer(self, references: list[str]) -> None:
        """Log which tokeniser BLEU uses, and warn if it does not suit these references."""
        name = self._bleu.tokenizer_signature
        logger.info("BLEU uses the tokeniser %s", name)
        if is_tokenized(references) and name != "none":
            logger.warning("BLEU is on tokenised text; --eval-bleu-detok moses undoes that")
        if is_unspaced(references) and name in _TOKENIZERS_THAT_NEED_SPACES:
            logger.warning(
                "the references have no spaces between words, so BLEU means little; give "
                "--eval-bleu-tokenizer zh, ja-mecab or char"
            )
