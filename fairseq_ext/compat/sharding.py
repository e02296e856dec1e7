"""Refuse `--ddp-backend fully_sharded` for a criterion that reads weights past the wrapper.

Outside a wrapped module's own call, each rank holds only a shard of its weights.
"""

from functools import wraps
from typing import Any

from fairseq.criterions import CRITERION_REGISTRY
from fairseq.distributed import utils
from fairseq.trainer import Trainer

from fairseq_ext.errors import InputError


def _check_backend(cfg: Any, criterion: object) -> None:
    """Refuse full sharding, if the criterion or its class needs whole weights."""
    distributed = getattr(cfg, "distributed_training", cfg)  # A namespace has no groups.
    backend = getattr(distributed, "ddp_backend", None)
    if backend == "fully_sharded" and getattr(criterion, "needs_whole_weights", False):
        raise InputError(
            "this criterion needs the whole weights on each rank, so it cannot train with "
            "--ddp-backend fully_sharded; use pytorch_ddp or legacy_ddp"
        )


def apply() -> bool:
    stock_call = utils.call_main
    stock_init = Trainer.__init__

    @wraps(stock_call)
    def call_main(cfg: Any, *args: Any, **kwargs: Any) -> Any:
        criterion_name = getattr(cfg.criterion, "_name", None)
        _check_backend(cfg, CRITERION_REGISTRY.get(criterion_name))
        return stock_call(cfg, *args, **kwargs)

    @wraps(stock_init)  # Hydra imports the plugin only after that call.
    def __init__(
        self: Trainer, cfg: Any, task: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any
    ) -> None:
        _check_backend(cfg, criterion)
        stock_init(self, cfg, task, model, criterion, *args, **kwargs)

    utils.call_main = call_main
    Trainer.__init__ = __init__
    return True
