"""Let the ranks share the rows of each batch, under a criterion's `--share-batches`.

fairseq gives each rank whole batches, so more cards make a larger update. A smaller `--max-tokens`
does not undo that: it groups other sentences, and leaves out those that no longer fit. Here every
rank draws the batches of a single process, and trains on its own rows of each.
"""

from functools import wraps
from typing import Any

from fairseq.trainer import Trainer

Sample = dict[str, Any]


def shares_batches(cfg: Any) -> bool:
    """Whether a training with these settings has `--share-batches`."""
    criterion = getattr(cfg, "criterion", None)
    return bool(getattr(criterion, "share_batches", False))


def _own_rows(trainer: Trainer, sample: Sample) -> Sample:
    """Take this rank's rows of a batch. For an empty result, fairseq replays a dummy batch."""
    if not sample:
        return sample
    parts = trainer.get_criterion().split_batch(sample, trainer.data_parallel_world_size)
    if trainer.data_parallel_rank >= len(parts):
        return {}
    return parts[trainer.data_parallel_rank]


def apply() -> bool:
    stock_iterator = Trainer.get_train_iterator
    stock_step = Trainer.train_step

    @wraps(stock_iterator)
    def get_train_iterator(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        if shares_batches(self.cfg):
            kwargs["shard_batch_itr"] = False
        return stock_iterator(self, *args, **kwargs)

    @wraps(stock_step)
    def train_step(self: Trainer, samples: list[Sample], *args: Any, **kwargs: Any) -> Any:
        if shares_batches(self.cfg):
            samples = [_own_rows(self, sample) for sample in samples]
        return stock_step(self, samples, *args, **kwargs)

    Trainer.get_train_iterator = get_train_iterator
    Trainer.train_step = train_step
    return True
