"""Let `--bf16` mean bfloat16 on a GPU or CPU. fairseq takes it to mean a TPU as well.

The flags are still being parsed when the plugin is imported. So this waits for the call that starts
training or validation.
"""

from functools import wraps
from importlib.util import find_spec
from typing import Any

from fairseq.distributed import utils
from omegaconf import DictConfig


def _turn_tpu_off(cfg: DictConfig) -> None:
    """Unset `tpu` in every group of settings, since each has its own copy of the flag."""
    for group in cfg.values():
        has_flag = "tpu" in group if isinstance(group, DictConfig) else hasattr(group, "tpu")
        if has_flag:
            group.tpu = False


def apply() -> bool:
    stock = utils.call_main

    @wraps(stock)
    def call_main(cfg: DictConfig, *args: Any, **kwargs: Any) -> Any:
        if cfg.common.bf16 and cfg.common.tpu and find_spec("torch_xla") is None:
            _turn_tpu_off(cfg)
        return stock(cfg, *args, **kwargs)

    utils.call_main = call_main
    return True
