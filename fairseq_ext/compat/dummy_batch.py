"""Count every sentence of an update in which one rank runs out of data.

Such a rank replays a dummy batch. If that is its last micro-batch, fairseq zeroes the sample size
and the logs of the real ones too, but keeps their gradients.
"""

from functools import wraps
from typing import Any

from fairseq.trainer import Trainer


def apply() -> bool:
    stock = Trainer.train_step

    @wraps(stock)
    def train_step(self: Trainer, samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        real_samples = [sample for sample in samples if sample]
        # Fully sharded training communicates in every micro-batch, so it needs the dummies.
        if real_samples and not self.is_fsdp:
            samples = real_samples
        return stock(self, samples, *args, **kwargs)

    Trainer.train_step = train_step
    return True
