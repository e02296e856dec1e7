"""Bringing the `decode` graph of export formats 1 to 3 up to date, in memory.

That graph computes the logits, and does not hand them out. The library `onnx` takes a second to
import, and the small install lacks it. But protocol buffers that are joined end to end read as one
message, so an output can be added by appending its bytes.
"""

import re

# The numbers of the fields in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_OUTPUT = 12
_VALUE_NAME = 1


def with_logits(graph: bytes) -> bytes:
    """The logits are what the graph's last `Flatten` reads, on their way to the argmax."""
    node = rb'\n.([ -~]+)\x12.[ -~]+\x1a.[ -~]+"\x07Flatten'  # Its input, output, name and type.
    logits = re.findall(node, graph, re.DOTALL)[-1]
    return graph + _field(_MODEL_GRAPH, _field(_GRAPH_OUTPUT, _field(_VALUE_NAME, logits)))


def _field(number: int, content: bytes) -> bytes:
    """Its tag, its length in two groups of seven bits, and its content."""
    high, low = divmod(len(content), 128)
    return bytes([number << 3 | 2, 128 | low, high]) + content
