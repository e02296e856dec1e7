"""What a search needs of a model: its stages, as functions of arrays.

`nat/engines/stages.py` defines the stages, with their shapes. An export has a graph for each.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from fairseq_ext.runtime.guidance import Guide

BOS, PAD, EOS, UNK = range(4)
"""The special symbols of a fairseq dictionary."""

CPU_MICRO_BATCH = 768
"""The output tokens that a CPU takes at once. Few enough for their logits to stay in its cache, and
for the rows to be of like length."""

OUTPUTS = {
    "encode": ("states", "embeddings", "probabilities", "copies"),
    "draw": ("drawn",),
    "fit": ("copies",),
    "decode_all": ("outputs", "logits", "columns", "candidates", "scores"),
    "decode": ("outputs",),
    "decode_logits": ("logits", "columns"),
    "decode_top": ("candidates", "scores"),
    "decode_scored": ("candidates", "scores"),
    "read": ("memory",),
    "rank": ("scores",),
    "verify": ("scores", "best", "best_scores", "present"),
}
TRACED_AS = {"decode": "decode_all", "rank": "verify"}
"""A stage whose graph is that of a stage with more outputs, so that one graph serves several."""
SERVED_BY = {stage: graph for graph, stage in TRACED_AS.items()}
SERVED_BY |= {"decode_logits": "decode", "decode_top": "decode"}
OPAQUE = ("states", "embeddings", "memory", "present")
"""These outputs may stay on their device. A search only picks their rows and hands them back."""


@dataclass(frozen=True)
class Traits:
    source_limit: int
    """The most tokens of a source, end-of-sentence included."""
    target_limit: int
    spare_copies: float = 0.0
    """A student's, from its training."""
    rules: tuple[str, ...] = ()
    """A student's choices for `fertility_decoding`, in the order in which `encode` numbers them."""
    blank: bool = False
    """Whether a student writes `BOS` as a blank, which parts equal tokens and is then dropped."""


class Sharing(Enum):
    """Which sentences may share a call to an engine without changing each other's results."""

    ANY = auto()
    SAME_SHAPE = auto()
    """Int8 with fixed scales. Padding may change the last bit of a sum, and int8 magnifies that.
    So a sentence must be padded in the same way whatever its batch."""
    NONE = auto()
    """Int8 with scales that are taken from the whole batch."""


class Engine(Protocol):
    """Runs a student or a teacher. It may be called from several threads at once."""

    traits: Traits
    sharing: Sharing

    @property
    def on_cpu(self) -> bool: ...

    @property
    def guide(self) -> "Guide | None":
        """A student's n-grams, if it has any."""

    def run(self, stage: str, **inputs: Any) -> list[Any]:
        """From numpy arrays and Python numbers to the arrays that `OUTPUTS` names."""
