"""What a search needs of a model: its stages, as functions of arrays.

`nat/engines/stages.py` defines the stages, with their shapes. An export has a graph for each.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from fairseq_ext.runtime.search.guidance import Guide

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


Opaque: TypeAlias = Any
"""An array or a tensor."""
Decode = Literal["decode", "decode_logits", "decode_top", "decode_scored"]


class Encoding(NamedTuple):
    """What a student makes of [sentences, source] tokens."""

    tokens: np.ndarray
    states: Opaque
    embeddings: Opaque
    probabilities: np.ndarray
    copies: np.ndarray


class Reading(NamedTuple):
    """What a teacher makes of them."""

    tokens: np.ndarray
    memory: Opaque


class Verdicts(NamedTuple):
    scores: np.ndarray
    best: np.ndarray
    best_scores: np.ndarray
    present: Opaque


class Engine(ABC):
    """Runs a student or a teacher. It may be called from several threads at once.

    `sentences` is always [batch]: for each row of a call, the source that it belongs to.
    """

    traits: Traits
    sharing: Sharing

    @property
    def on_cpu(self) -> bool:
        return True

    @property
    @abstractmethod
    def guide(self) -> "Guide | None":
        """A student's n-grams, if it has any."""

    @abstractmethod
    def run(self, stage: str, **inputs: object) -> list[Any]:
        """From arrays and Python numbers to the arrays that `OUTPUTS` names."""

    def encode(self, tokens: np.ndarray, rule: int, spare: float, limit: int) -> Encoding:
        found = self.run("encode", tokens=tokens, rule=rule, spare=spare, limit=limit)
        return Encoding(tokens, *found)

    def draw(self, encoding: Encoding, uniforms: np.ndarray, temperature: float) -> np.ndarray:
        given = {"probabilities": encoding.probabilities, "uniforms": uniforms}
        return self.run("draw", **given, temperature=temperature)[0]

    def fit(
        self, encoding: Encoding, fertilities: np.ndarray, spare: float, limit: int
    ) -> np.ndarray:
        given = {"tokens": encoding.tokens, "probabilities": encoding.probabilities}
        return self.run("fit", **given, fertilities=fertilities, spare=spare, limit=limit)[0]

    def decode(
        self,
        stage: Decode,
        encoding: Encoding,
        sentences: np.ndarray,
        copies: np.ndarray,
        width: int,
        unkpen: float,
    ) -> list[np.ndarray]:
        tokens, states, embeddings, *_ = encoding
        given = _select(sentences, tokens=tokens, states=states, embeddings=embeddings)
        return self.run(stage, **given, copies=copies, width=width, unkpen=unkpen)

    def read(self, tokens: np.ndarray) -> Reading:
        return Reading(tokens, *self.run("read", tokens=tokens))

    def rank(self, reading: Reading, sentences: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Its graph is that of `verify`, so it is given all places and no past."""
        places = np.arange(outputs.shape[1]) + np.zeros_like(outputs)
        given = _select(sentences, **reading._asdict()) | {"outputs": outputs, "places": places}
        return self.run("rank", **given, past=reading.memory[:, :0][sentences], unkpen=0.0)[0]

    def verify(
        self,
        reading: Reading,
        sentences: np.ndarray,
        outputs: np.ndarray,
        places: np.ndarray,
        past: Opaque,
        unkpen: float,
    ) -> Verdicts:
        given = _select(sentences, **reading._asdict()) | {"outputs": outputs, "places": places}
        return Verdicts(*self.run("verify", **given, past=past, unkpen=unkpen))


def _select(sentences: np.ndarray, **arrays: Opaque) -> dict[str, Opaque]:
    """The rows of each array that these sentences need, and in `rows` each one's place there."""
    if len(arrays["tokens"]) == 1:
        return arrays | {"rows": sentences}
    used, rows = np.unique(sentences, return_inverse=True)
    return {name: values[used] for name, values in arrays.items()} | {"rows": rows}
