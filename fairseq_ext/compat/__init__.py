"""Repairs to fairseq. Each module's `apply` says whether it found its fault and mended it."""

from functools import cache
from importlib import import_module

_REPAIRS = (
    "safe_loading",
    "checked_loading",
    "old_checkpoints",
    "idle_weights",
    "whole_copies",
    "last_batch",
    "dummy_batch",
    "resumed_batches",
    "resumed_ranks",
    "old_numpy",
    "length_beam",
    "encoder_fast_path",
    "bfloat16",
    "swish",
    "sharding",
    "damaged_data",
    "byte_subwords",
    "hyphenated_languages",
    "shared_flags",
    "sacrebleu_flag",
    "unknown_model",
    "validation_bleu",
    "mbart_task",
    "before_saving",
    "out_of_memory",
    "shared_batches",  # After out_of_memory, which then cuts up one rank's rows.
    "early_stop",
    "save_on_request",
)


@cache
def apply_repairs() -> tuple[str, ...]:
    """Apply the repairs, once a process, and return the names of those in force."""
    in_force = []
    for name in _REPAIRS:
        repair = import_module(f"{__name__}.{name}")
        if repair.apply():
            in_force.append(name)
    return tuple(in_force)
