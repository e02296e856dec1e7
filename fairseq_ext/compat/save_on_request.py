"""Save after the current update when a file named `save_now` appears in `--save-dir`.

fairseq saves only by updates and epochs, so nothing can ask for a save before a run is stopped.
"""

from functools import wraps
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils
from fairseq.trainer import Trainer

REQUEST = "save_now"


def apply() -> bool:
    stock_iterator = Trainer.get_train_iterator
    stock_step = Trainer.train_step

    @wraps(stock_iterator)
    def get_train_iterator(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        self.epoch_iterator = stock_iterator(self, *args, **kwargs)
        return self.epoch_iterator

    @wraps(stock_step)
    def train_step(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        log = stock_step(self, *args, **kwargs)
        request = Path(self.cfg.checkpoint.save_dir, REQUEST)
        if _saves_alone(self) and request.exists():
            request.unlink(missing_ok=True)
            checkpoint_utils.save_checkpoint(
                self.cfg.checkpoint, self, self.epoch_iterator, val_loss=None
            )
        return log

    Trainer.get_train_iterator = get_train_iterator
    Trainer.train_step = train_step
    return True


def _saves_alone(trainer: Trainer) -> bool:
    """Whether this rank can write a whole checkpoint without a word to the others."""
    shards_optimizer = str(trainer.cfg.distributed_training.zero_sharding) != "none"
    is_sharded = trainer.is_fsdp or shards_optimizer
    return trainer.is_data_parallel_master and not is_sharded
