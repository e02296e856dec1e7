"""What adapts the `decode` graph of an older export as it loads, so that no search knows of it."""

import re

import numpy as np

from fairseq_ext.runtime.onnx.engines import GraphStudent
from fairseq_ext.runtime.search.engine import DecodedLogits, DecoderInput
from fairseq_ext.runtime.search.hypothesis import Hypothesis
from fairseq_ext.tokenization.special_ids import FIRST_WORD

# The numbers of the fields in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_OUTPUT = 12
_VALUE_NAME = 1

_LENGTH_DELIMITED = 2  # The wire type of a field that holds text or a message.
_MORE_BYTES = 0x80  # A length is written in groups of seven bits. This bit says that one follows.

# Each field of a node is a tag, one byte of length, and printable text.
_FLATTEN_NODE = re.compile(
    rb"""
    \x0a . (?P<input>[ -~]+)
    \x12 . [ -~]+               # Its output.
    \x1a . [ -~]+               # Its name.
    \x22 \x07 Flatten           # Its type.
    """,
    re.DOTALL | re.VERBOSE,
)


def with_logits(graph: bytes) -> bytes:
    """Add the logits to the outputs of the `decode` graph of formats 1 to 3.

    They are what the graph's last `Flatten` reads, on their way to the argmax. The library `onnx`
    takes a second to import, and the small install lacks it. But protocol buffers that are joined
    end to end read as one message, so an output can be added by appending its bytes.
    """
    logits_name = _FLATTEN_NODE.findall(graph)[-1]
    value = _encode_field(_VALUE_NAME, logits_name)
    output = _encode_field(_GRAPH_OUTPUT, value)
    return graph + _encode_field(_MODEL_GRAPH, output)


def _encode_field(number: int, content: bytes) -> bytes:
    """Return a field of a protocol buffer: its tag, its length in two bytes, and its content."""
    tag = number << 3 | _LENGTH_DELIMITED
    high_bits, low_bits = divmod(len(content), _MORE_BYTES)
    return bytes([tag, _MORE_BYTES | low_bits, high_bits]) + content


class StudentWithoutColumns(GraphStudent):
    """A student of formats 1 to 4, whose graph does not tell the token of each logit."""

    def decode_logits(self, inputs: DecoderInput) -> DecodedLogits:
        (logits,) = self._sessions.run_graph("decode", ["logits"], inputs._asdict())
        return DecodedLogits(logits, columns=np.zeros((1, 0), np.int64))

    def find_columns(self, decoded: DecodedLogits, hypothesis: Hypothesis) -> np.ndarray:
        """Take each word for its position's best, since nothing guides or verifies this student."""
        word_logits = decoded.logits[0, hypothesis.places, FIRST_WORD:]
        best_words = FIRST_WORD + word_logits.argmax(axis=1)
        is_word = hypothesis.tokens >= FIRST_WORD
        return np.where(is_word, best_words, hypothesis.tokens)
