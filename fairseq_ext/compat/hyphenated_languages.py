"""Find the direction of a `data-bin` whose language codes hold hyphens, such as en-pt-BR."""

import os
from collections.abc import Sequence
from functools import wraps

from fairseq.data import data_utils

from fairseq_ext.tokenization.languages import language_pairs


def apply() -> bool:
    stock = data_utils.infer_language_pair

    @wraps(stock)
    def infer_language_pair(path: str) -> Sequence[str | None]:
        # fairseq takes the first name with one hyphen, which may be dict.pt-BR.txt.
        if os.path.isdir(path):
            pairs = language_pairs(os.listdir(path))
            if len(pairs) == 1:
                return list(pairs.pop())
        return stock(path)

    data_utils.infer_language_pair = infer_language_pair
    return True
