"""Give a task a step before a checkpoint is saved, as fairseq gives it one before validating."""

from functools import wraps
from typing import Any

from fairseq.trainer import Trainer


def apply() -> bool:
    stock = Trainer.save_checkpoint

    @wraps(stock)
    def save_checkpoint(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        before_saving = getattr(self.task, "before_saving", None)
        if before_saving:
            before_saving()
        return stock(self, *args, **kwargs)

    Trainer.save_checkpoint = save_checkpoint
    return True
