"""Let the mBART task start. It reads its settings from `args`, which its base class calls `cfg`."""

from functools import wraps
from typing import Any

from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask


def apply() -> bool:
    stock = TranslationFromPretrainedBARTTask.__init__

    @wraps(stock)
    def __init__(
        self: TranslationFromPretrainedBARTTask, args: Any, *others: Any, **keywords: Any
    ) -> None:
        stock(self, args, *others, **keywords)
        self.args = args

    TranslationFromPretrainedBARTTask.__init__ = __init__
    return True
