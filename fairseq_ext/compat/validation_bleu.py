"""Mend `--eval-bleu` of the stock `translation` task, with which teachers are trained.

It tokenises every language as if it were English. And a bare `--eval-bleu-remove-bpe` removes `@@`
alone, so that sentencepiece data is scored on its subwords.
"""

import copy
import logging
from functools import wraps
from types import SimpleNamespace
from typing import Any

from fairseq.tasks.translation import TranslationTask

from fairseq_ext.bleu import build_bleu, needs_segmenting
from fairseq_ext.tokenization.joining import subword_scheme

logger = logging.getLogger(__name__)


def _mended(task: Any) -> Any:
    """A copy of the task with other settings, since its own are saved in each checkpoint."""
    copied = copy.copy(task)
    cfg = copied.cfg = copy.deepcopy(task.cfg)
    is_bare = cfg.eval_bleu_remove_bpe in ("@@ ", "@@")
    if is_bare and subword_scheme(task.tgt_dict.symbols) == "sentencepiece":
        cfg.eval_bleu_remove_bpe = "sentencepiece"
    if needs_segmenting(cfg.target_lang or "") and not cfg.eval_tokenized_bleu:
        bleu = build_bleu("auto", cfg.target_lang)
        logger.info("BLEU uses the tokeniser %s", bleu.tokenizer_signature)
        decode = task.tokenizer.decode if task.tokenizer else str
        copied.tokenizer = SimpleNamespace(decode=lambda line: bleu.tokenizer(decode(line)))
        cfg.eval_tokenized_bleu = True
    return copied


def apply() -> bool:
    stock = TranslationTask._inference_with_bleu

    @wraps(stock)
    def _inference_with_bleu(self: Any, *args: Any) -> Any:
        if not hasattr(self, "_bleu_twin"):
            self._bleu_twin = _mended(self)
        return stock(self._bleu_twin, *args)

    TranslationTask._inference_with_bleu = _inference_with_bleu
    return True
