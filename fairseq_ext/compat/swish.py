"""Let a Transformer have swish, as Marian's do. fairseq gives the class in place of a function."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from fairseq import utils


def apply() -> bool:
    stock = utils.get_activation_fn

    @wraps(stock)
    def get_activation_fn(activation: str) -> Callable[..., Any]:
        if activation == "swish":
            return torch.nn.functional.silu
        return stock(activation)

    utils.get_activation_fn = get_activation_fn
    return True
