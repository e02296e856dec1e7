"""The steps from fertility logits to the decoder's copies, as nodes.

They follow `ops/fertility.py`, but hold fertilities as their running sums, `ends`: [batch, source].
"""

import torch
from onnx import TensorProto

from fairseq_ext.models.onnx.graph import Graph
from fairseq_ext.models.rich_inputs import PLACES
from fairseq_ext.models.variant import Variant
from fairseq_ext.ops.fertility import MAX_FERTILITY

RULES = ("argmax", "average", "running")


def _integers(g: Graph, floats: str) -> str:
    return g("Cast", floats, to=TensorProto.INT64)


def _by_rule(g: Graph, rule: str, probabilities: str, is_word: str) -> str:
    if rule == "argmax":
        likeliest = g("ArgMax", probabilities, axis=2, keepdims=0)
        return g("CumSum", g("Where", is_word, likeliest, 0), 1)
    weighted = g("Mul", probabilities, torch.arange(MAX_FERTILITY + 1.0))
    expected = g("Where", is_word, g("ReduceSum", weighted, [2], keepdims=0), 0.0)
    if rule == "average":
        expected = g("Round", expected)
    return _integers(g, g("Round", g("CumSum", expected, 1)))


def predict_ends(g: Graph, logits: str, real: str, rule: str, variant: Variant, limit: int) -> str:
    """The rule, `make_decodable` and `FertilityDecoder.copies`.

    `logits` is [batch, source, classes]. Each source has a word, and is padded on the right.
    """
    position = g("Range", 0, g("Gather", g("Shape", real), 1), 1)
    words = g("Sub", g("ReduceSum", g("Where", real, 1, 0), [1]), 1)  # [batch, 1]
    is_word, rank = g("Less", position, words), g("Min", g("Add", position, 1), words)
    probabilities = g("Softmax", logits)
    ends = _by_rule(g, rule, probabilities, is_word)

    p_zero = g("Where", is_word, g("Gather", probabilities, 0, axis=2), 2.0)
    one_copy = g("Where", g("Less", position, g("ArgMin", p_zero, axis=1)), 0, 1)
    ends = g("Where", g("Equal", g("ReduceMax", ends, [1]), 0), one_copy, ends)
    if variant.spare_copies:
        spare = g("Mul", g("Cast", rank, to=TensorProto.FLOAT), float(variant.spare_copies))
        ends = g("Add", ends, _integers(g, g("Ceil", spare)))
    ends = g("Min", ends, limit - 1)
    if variant.uniform_copy:
        length = g("ReduceMax", ends, [1])
        reach = g("Sub", g("Mul", g("Add", g("Mul", rank, 2), 1), length), 1)
        ends = g("Min", g("Div", reach, g("Mul", words, 2)), length)
    return g("Add", ends, g("Where", is_word, 0, 1))


class Copies:
    """The output positions that `ends` call for.

    Attributes:
        lengths: [batch, 1]
        time: [target], the positions.
        real: [batch, target], false at padding.
        source: [batch, target], the position that each copies.
    """

    def __init__(self, g: Graph, ends: str) -> None:
        self._g, self._ends = g, ends
        self.lengths = g("ReduceMax", ends, [1])
        self.time = g("Range", 0, g("ReduceMax", ends, keepdims=0), 1)
        self.real = g("Less", self.time, self.lengths)
        inside = g("Unsqueeze", g("Min", self.time, g("Sub", self.lengths, 1)), [2])
        passed = g("LessOrEqual", g("Unsqueeze", ends, [1]), inside)  # [batch, target, source]
        self.source = g("ReduceSum", _integers(g, passed), [2], keepdims=0)

    def places(self) -> str:
        """As `copy_places`: [batch, target]."""
        g = self._g
        start, end = (
            g("GatherElements", bounds, self.source, axis=1)
            for bounds in (g("Pad", self._ends, [0, 1, 0, 0]), self._ends)
        )
        before, after = (
            g("Clip", count, 0, PLACES - 1)
            for count in (g("Sub", self.time, start), g("Sub", g("Sub", end, 1), self.time))
        )
        return g("Add", g("Mul", before, PLACES), after)
