"""Give a task a step before a checkpoint is saved, as fairseq gives it one before validating."""

from functools import wraps
from typing import Any

from fairseq.trainer import Trainer


def apply() -> bool:
    stock = Trainer.save_checkpoint

    @wraps(stock)
    def save_checkpoint(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        if step := getattr(self.task, "before_saving", None):
            step()
        return stock(self, *args, **kwargs)

    Trainer.save_checkpoint = save_checkpoint
    return True
