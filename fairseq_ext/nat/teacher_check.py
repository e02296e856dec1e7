"""Telling whether a teacher reads a folder's ids as its own, from how it predicts the pairs."""

import numpy as np
import torch
from fairseq.models.transformer import TransformerModelBase

from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.estimates import spread
from fairseq_ext.nat.teacher import read_outputs, read_sources, teacher_log_probs

_PAIRS, _BANDS = 100, 4


@torch.no_grad()
def translates(teacher: TransformerModelBase, folder: PreparedFolder, split: str) -> bool:
    """Whether it predicts the references better than their tokens' frequencies alone do.

    Dictionaries of one language start alike, so common and rare tokens are judged apart.
    """
    sources, targets = folder.sources(split), folder.targets(split, REFERENCES)
    most = teacher.max_positions()
    (fitting,) = np.nonzero((sources.sizes <= most[0]) & (targets.sizes <= most[1]))
    tokens, scores = [], []
    for line in fitting[spread(len(fitting), _PAIRS)]:
        source, target = sources[line][None], targets[line][None]
        features = read_outputs(teacher, source, read_sources(teacher, source), target)
        scores += (
            teacher_log_probs(teacher, features).gather(2, target[..., None]).flatten().tolist()
        )
        tokens += target[0].tolist()
    if not tokens:
        return False
    gains = np.array(scores) - np.log(np.bincount(tokens)[tokens] / len(tokens))
    bands = np.array_split(gains[np.argsort(tokens)], min(_BANDS, len(tokens)))
    return all(band.mean() > 0 for band in bands)
