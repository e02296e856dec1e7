"""Let a run go on at its place in the epoch, on another number of ranks.

fairseq saves how many batches one rank has had. On fewer ranks it would repeat batches, and on more
it would skip some, or stop with a "dataloader mismatch".
"""

from functools import wraps
from typing import Any

from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator

from fairseq_ext.compat.shared_batches import shares_batches


def _count_shards(cfg: Any) -> int:
    """Count the ranks that took batches of their own, in a training with these saved settings."""
    if shares_batches(cfg):
        return 1
    distributed = getattr(cfg, "distributed_training", None)
    common = getattr(cfg, "common", None)
    ranks = getattr(distributed, "distributed_world_size", 1)
    ranks_per_model = getattr(common, "model_parallel_size", 1)
    return ranks // ranks_per_model


def apply() -> bool:
    stock_upgrade = checkpoint_utils._upgrade_state_dict
    stock_load = EpochBatchIterator.load_state_dict

    @wraps(stock_upgrade)
    def _upgrade_state_dict(state: dict[str, Any]) -> dict[str, Any]:
        state = stock_upgrade(state)
        position = state["extra_state"]["train_iterator"]
        if position and position.get("iterations_in_epoch"):
            position["num_shards"] = _count_shards(state.get("cfg"))
        return state

    @wraps(stock_load)
    def load_state_dict(self: EpochBatchIterator, state_dict: dict[str, Any]) -> None:
        if "num_shards" in state_dict:
            batches = state_dict["iterations_in_epoch"] * state_dict["num_shards"]
            state_dict = state_dict | {"iterations_in_epoch": batches // self.num_shards}
        stock_load(self, state_dict)

    checkpoint_utils._upgrade_state_dict = _upgrade_state_dict
    EpochBatchIterator.load_state_dict = load_state_dict
    return True
