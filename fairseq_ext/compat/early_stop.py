"""End a training, with a last save, when its task has a `reason_to_stop`.

fairseq stops early only by a validation loss, or between epochs.
"""

import logging
from functools import wraps
from typing import Any

from fairseq.trainer import Trainer

logger = logging.getLogger(__name__)

STOPPING = "the training is complete"


def apply() -> bool:
    stock_step = Trainer.train_step

    @wraps(stock_step)
    def train_step(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        log = stock_step(self, *args, **kwargs)
        reason = self.task.reason_to_stop() if hasattr(self.task, "reason_to_stop") else None
        if reason:
            logger.info("%s: %s", STOPPING, reason)
            # fairseq-train reads this after each update.
            self.cfg.optimization.max_update = self.get_num_updates()
        return log

    Trainer.train_step = train_step
    return True
