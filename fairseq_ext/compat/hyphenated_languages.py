"""Find the direction of a `data-bin` whose language codes hold hyphens, such as en-pt-BR."""

import os
from functools import wraps
from typing import Any

from fairseq.data import data_utils

from fairseq_ext.tokenization.languages import language_pairs


def apply() -> bool:
    stock = data_utils.infer_language_pair

    @wraps(stock)
    def infer_language_pair(path: str) -> Any:
        # fairseq takes the first name with one hyphen, which may be dict.pt-BR.txt.
        pairs = language_pairs(os.listdir(path)) if os.path.isdir(path) else set()
        return list(pairs.pop()) if len(pairs) == 1 else stock(path)

    data_utils.infer_language_pair = infer_language_pair
    return True
