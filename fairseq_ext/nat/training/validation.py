"""`--eval-bleu`: the same BLEU as that of `evaluate-mt`."""

import logging
from typing import Any

from sacrebleu.metrics import BLEUScore
from torch import Tensor

from fairseq_ext.bleu import build_bleu, is_tokenized, is_unspaced
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.files.text import printable

logger = logging.getLogger(__name__)

_KNOWN_SCHEMES = (None, "@@ ", "@@", "subword_nmt", "sentencepiece")


class ValidationBleu:
    """On joined subwords, against the original references where the batch has them."""

    def __init__(self, cfg: Any, words: Vocabularies, detokenizer: Any) -> None:
        self._cfg = cfg
        self._words = words
        self._detokenizer = detokenizer
        # Recipes pass a bare --eval-bleu-remove-bpe, which means `@@`, whatever the data has.
        self._scheme = (
            None if cfg.eval_bleu_remove_bpe in _KNOWN_SCHEMES else cfg.eval_bleu_remove_bpe
        )
        choice = "none" if cfg.eval_tokenized_bleu else str(cfg.eval_bleu_tokenizer)
        self._bleu = build_bleu(choice, words.target_lang)
        self._is_new = True

    def __call__(self, outputs: list[Tensor], sample: dict[str, Any]) -> BLEUScore:
        def joined(rows: Any, unknown: str) -> list[str]:
            return [self._words.target_text(row.tolist(), self._scheme, unknown) for row in rows]

        texts = joined(outputs, "<unk>")
        references = sample.get("references") or joined(sample["target"], "UNKNOWN")
        if self._detokenizer:
            texts, references = ([*map(self._detokenizer.decode, x)] for x in (texts, references))
        if self._cfg.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", printable(texts[0]))
            logger.info("example reference: %s", printable(references[0]))
        if self._is_new:
            self._is_new = False
            self._judge(references)
        return self._bleu.corpus_score(texts, [references])

    def _judge(self, references: list[str]) -> None:
        name = self._bleu.tokenizer_signature
        logger.info("BLEU uses the tokeniser %s", name)
        if is_tokenized(references) and name != "none":
            logger.warning("BLEU is on tokenised text; --eval-bleu-detok moses undoes that")
        if is_unspaced(references) and name in ("13a", "intl", "none"):
            logger.warning(
                "the references have no spaces between words, so BLEU means little; give "
                "--eval-bleu-tokenizer zh, ja-mecab or char"
            )
