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


def _copy_for_scoring(task: TranslationTask) -> TranslationTask:
    """Copy the task, and give the copy the settings that score its language and subwords rightly.

    The task's own settings stay, since they are saved in each checkpoint.
    """
    cfg = copy.deepcopy(task.cfg)
    scorer = copy.copy(task)
    scorer.cfg = cfg
    flag_is_bare = cfg.eval_bleu_remove_bpe in ("@@ ", "@@")
    if flag_is_bare and subword_scheme(task.tgt_dict.symbols) == "sentencepiece":
        cfg.eval_bleu_remove_bpe = "sentencepiece"
    if needs_segmenting(cfg.target_lang or "") and not cfg.eval_tokenized_bleu:
        bleu = build_bleu("auto", cfg.target_lang)
        logger.info("BLEU uses the tokeniser %s", bleu.tokenizer_signature)

        def decode_and_segment(line: str) -> str:
            if task.tokenizer:
                line = task.tokenizer.decode(line)
            return bleu.tokenizer(line)

        scorer.tokenizer = SimpleNamespace(decode=decode_and_segment)
        cfg.eval_tokenized_bleu = True
    return scorer


def apply() -> bool:
    stock = TranslationTask._inference_with_bleu

    @wraps(stock)
    def _inference_with_bleu(self: TranslationTask, *args: Any) -> Any:
        if not hasattr(self, "_bleu_task"):
            self._bleu_task = _copy_for_scoring(self)
        return stock(self._bleu_task, *args)

    TranslationTask._inference_with_bleu = _inference_with_bleu
    return True
