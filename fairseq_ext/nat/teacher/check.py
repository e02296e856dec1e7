"""Telling whether a teacher reads a folder's ids as its own, from how it predicts the pairs."""

import numpy as np

from fairseq_ext.data.folder import REFERENCES, PreparedFolder
from fairseq_ext.estimates import spread
from fairseq_ext.generate.scoring import score
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.tokenization.special_ids import EOS

_PAIRS = 100
_BANDS = 4


def translates(teacher: Teacher, folder: PreparedFolder, split: str) -> bool:
    """Whether it predicts the references better than their tokens' frequencies alone do.

    Dictionaries of one language start alike, so common and rare tokens are judged apart.
    """
    sources = folder.sources(split)
    targets = folder.targets(split, REFERENCES)
    most = teacher.max_positions()
    (fitting,) = np.nonzero((sources.sizes <= most[0]) & (targets.sizes <= most[1]))
    lines = fitting[spread(len(fitting), _PAIRS)]
    prompts = [Prompt([EOS], sources[line].tolist()) for line in lines]
    texts = [targets[line].tolist() for line in lines]
    tokens = [token for text in texts for token in text]
    if not tokens:
        return False
    found = score(FairseqModel(teacher), prompts, texts, "the teacher")
    losses = np.concatenate([one.losses for one in found])
    gains = -losses - np.log(np.bincount(tokens)[tokens] / len(tokens))
    bands = np.array_split(gains[np.argsort(tokens)], min(_BANDS, len(tokens)))
    return all(band.mean() > 0 for band in bands)
