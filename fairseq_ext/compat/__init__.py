"""Repairs to fairseq. Each module's `apply` says whether it found its fault and mended it."""

from functools import cache

from fairseq_ext.compat import (
    dummy_batch,
    encoder_fast_path,
    last_batch,
    old_numpy,
    resumed_batches,
    safe_loading,
)

_REPAIRS = (safe_loading, last_batch, dummy_batch, resumed_batches, old_numpy, encoder_fast_path)


@cache
def apply_repairs() -> tuple[str, ...]:
    """Apply the repairs, once a process, and return the names of those in force."""
    return tuple(repair.__name__.rpartition(".")[2] for repair in _REPAIRS if repair.apply())
