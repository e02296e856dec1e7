"""Writing a checkpoint that no training made, for `--finetune-from-model`."""

import warnings
from pathlib import Path
from typing import Any

import torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf
from torch import Tensor


def training_config(data: Path, flags: list[str]) -> Any:
    """The settings that `fairseq-train` would have with these flags."""
    args = options.parse_args_and_arch(options.get_training_parser(), ["data", *flags])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Hydra's notes on how fairseq calls it.
        cfg = convert_namespace_to_omegaconf(args)
    cfg.task.data = str(data.resolve())
    return cfg


def write_start(path: Path, cfg: Any, weights: dict[str, Tensor]) -> None:
    state = {
        "cfg": OmegaConf.to_container(cfg, resolve=True, enum_to_str=True),
        "model": weights,
        "optimizer_history": [
            {"criterion_name": "CrossEntropyCriterion", "lr_scheduler_state": {"best": None}}
        ],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    with path.open("wb") as stream:
        torch.save(state, stream)
