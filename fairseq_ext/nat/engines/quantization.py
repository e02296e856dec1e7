"""The products of an ONNX graph in int8, with scales that are fixed beforehand.

ONNX Runtime's quantiser rounds the weights. It would scale each product's input by its range over
the whole batch, so that a sentence's neighbours change its translation. Here the ranges are
measured once, on calibration inputs.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quant_utils, quantize_dynamic

from fairseq_ext.runtime.onnx.graphs import feed

_LEVELS = 255


def quantize(graph: onnx.ModelProto, calibration: Iterable[dict[str, Any]]) -> onnx.ModelProto:
    """The fertility predictor is small, and stays exact."""
    exact = [node.name for node in graph.graph.node if "fertility_predictor" in node.name]
    quant_utils.add_pre_process_metadata(graph)  # Else the quantiser logs advice to do so.
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "graph.onnx")
        quantize_dynamic(
            graph,
            out,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # Without VNNI, two products with larger weights overflow 16 bits.
            weight_type=QuantType.QInt8,
            nodes_to_exclude=exact,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        model = onnx.load(out)
    if nodes := [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]:
        ranges = _ranges(model, [node.input[0] for node in nodes], calibration)
        for node, (low, high) in zip(nodes, ranges, strict=True):
            _fix_scale(model.graph, node, low, high)
        _fuse_products(model)
    return model


def _ranges(
    model: onnx.ModelProto, names: list[str], calibration: Iterable[dict[str, Any]]
) -> np.ndarray:
    """The least and the greatest value of each tensor, with 0 between them: [names, 2]."""
    outputs = model.graph.output
    options = onnxruntime.SessionOptions()
    own = len(outputs)
    outputs.extend(map(helper.make_empty_tensor_value_info, names))
    options.intra_op_num_threads = 1
    graph = model.SerializeToString()
    del outputs[own:]
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    used = [value.name for value in session.get_inputs()]
    found = np.array(
        [
            [(x.min(initial=0), x.max(initial=0)) for x in session.run(names, feed(used, inputs))]
            for inputs in calibration
        ]
    )  # [inputs, names, 2]
    return np.stack([found[..., 0].min(axis=0), found[..., 1].max(axis=0)], axis=1)


def _fix_scale(graph: onnx.GraphProto, node: onnx.NodeProto, low: float, high: float) -> None:
    """Turn the scale and the zero point that a `DynamicQuantizeLinear` computes into constants."""
    scale = (high - low) / _LEVELS or 1.0
    values = np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)
    graph.initializer.extend(map(numpy_helper.from_array, values, node.output[1:]))
    node.op_type = "QuantizeLinear"
    node.input.extend(node.output[1:])
    del node.output[1:]


def _fuse_products(model: onnx.ModelProto) -> None:
    """Make one node of each product, its scaling and its bias.

    ONNX Runtime does that itself only while the scales are not constants.
    """
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    readers: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    absorbed: set[str] = set()
    for product in [node for node in graph.node if node.op_type == "MatMulInteger"]:
        (cast,) = readers[product.output[0]]
        (scaled,) = readers[cast.output[0]]
        scales = makers[scaled.input[1]]
        x, weight, *zero_points = product.input
        inputs = [x, weight, *scales.input, *zero_points]
        chain = [product, cast, scales, scaled]
        after = readers.get(scaled.output[0], [])
        if len(after) == 1 and after[0].op_type == "Add":
            (bias,) = set(after[0].input) - {scaled.output[0]}
            if bias in constants and constants[bias].dims == constants[weight].dims[1:]:
                inputs.append(bias)
                chain.append(after[0])
        fused = helper.make_node(
            "MatMulIntegerToFloat", inputs, chain[-1].output, product.name, domain="com.microsoft"
        )
        absorbed.update(node.output[0] for node in chain[:-1])
        chain[-1].CopyFrom(fused)
    nodes = [node for node in graph.node if node.output[0] not in absorbed]
    del graph.node[:]
    graph.node.extend(nodes)
    if all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
