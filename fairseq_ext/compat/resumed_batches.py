"""Give a resumed run the batches of an unbroken one.

fairseq groups sentences into batches once, seeded by the epoch that the process starts in. A run
resumed within a later epoch would regroup them, and so skip some sentences and repeat others.
"""

import inspect
from functools import wraps
from typing import Any

from fairseq.tasks import FairseqTask


def apply() -> bool:
    stock = FairseqTask.get_batch_iterator
    if "seed + epoch" not in inspect.getsource(stock):
        return False

    @wraps(stock)
    def get_batch_iterator(self: FairseqTask, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        regroups_each_epoch = (
            kwargs.get("disable_iterator_cache")
            or kwargs.get("update_epoch_batch_itr")
            or not self.can_reuse_epoch_itr(dataset)
        )
        epoch = kwargs.get("epoch", 1)
        is_grouped_already = dataset in self.dataset_to_epoch_iter
        if epoch <= 1 or regroups_each_epoch or is_grouped_already:
            return stock(self, dataset, *args, **kwargs)
        kwargs["epoch"] = 1
        iterator = stock(self, dataset, *args, **kwargs)
        iterator.epoch = epoch
        dataset.set_epoch(epoch)
        return iterator

    FairseqTask.get_batch_iterator = get_batch_iterator
    return True
