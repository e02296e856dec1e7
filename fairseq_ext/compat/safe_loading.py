"""Let torch's safe loader, the default since 2.6, read fairseq's checkpoints.

Only plain data classes join the allow-list, so a checkpoint that carries code is still refused.
"""

import argparse
import collections
import typing

import numpy as np
import torch


def allow_checkpoints() -> None:
    """Allow the classes that a checkpoint's file holds.

    This part needs no fairseq, so that it serves a plain `torch.load` too.
    """
    allowed: list[typing.Any] = [argparse.Namespace]

    # The meters of --eval-bleu hold arrays.
    allowed += [np.ndarray, np.dtype]
    for name in ("int32", "int64", "float32", "float64"):
        allowed.append(type(np.dtype(name)))
    for example in (np.zeros(1), np.float64()):
        constructor: typing.Any = example.__reduce__()[0]  # The function that unpickles it.
        allowed.append(constructor)
        # numpy 1 pickled it under another module.
        allowed.append((constructor, f"numpy.core.multiarray.{constructor.__name__}"))

    # fairseq 0.9 and before pickled their meters whole. Nothing reads them, so any record will do.
    for name in ("AverageMeter", "StopwatchMeter", "TimeMeter"):
        allowed.append((argparse.Namespace, f"fairseq.meters.{name}"))
    torch.serialization.add_safe_globals(allowed)


def apply() -> bool:
    import omegaconf
    from fairseq.distributed.utils import _TensorPlaceholder

    # On a resume, rank 0 pickles the loaded state for the other ranks.
    broadcast: list[typing.Any] = [
        omegaconf.DictConfig,
        omegaconf.ListConfig,
        omegaconf.base.ContainerMetadata,
        omegaconf.base.Metadata,
        omegaconf.nodes.AnyNode,
        typing.Any,
        dict,
        list,
        int,
        collections.defaultdict,
        _TensorPlaceholder,
    ]
    torch.serialization.add_safe_globals(broadcast)
    return True
