"""What a lab may build on, from a `--user-dir` of its own. docs/python.md has the promise.

Importing this module imports fairseq, and so registers the whole plugin with it.
"""

from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.unlikelihood.rules import register_candidates
from fairseq_ext.unlikelihood.sequence_criterion import SequenceCriterion
from fairseq_ext.unlikelihood.token_criterion import TokenCriterion

__all__ = ["FertilityTransformer", "SequenceCriterion", "TokenCriterion", "register_candidates"]
