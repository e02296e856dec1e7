"""Make `fairseq-generate --sacrebleu` score with sacreBLEU, as its help says.

fairseq chooses the scorer by `--scoring` alone, so the flag leaves the score a tokenised BLEU.
"""

import copy
from argparse import Namespace
from functools import wraps
from typing import Any

from fairseq.dataclass import utils


def apply() -> bool:
    stock = utils.override_module_args

    @wraps(stock)
    def override_module_args(args: Namespace) -> Any:
        has_default_scorer = getattr(args, "scoring", None) == "bleu"
        if has_default_scorer and getattr(args, "sacrebleu", False):
            args = copy.copy(args)
            args.scoring = "sacrebleu"
        return stock(args)

    utils.override_module_args = override_module_args
    return True
