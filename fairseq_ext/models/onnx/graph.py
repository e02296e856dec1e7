"""Writing an ONNX graph node by node, and running it."""

from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor

_CONTRIBUTED = ("DynamicQuantizeMatMul", "MultiHeadAttention", "Gelu")
_INT8_LIMIT = 63  # Without VNNI, the sum of two products with larger weights overflows 16 bits.


class Graph:
    """A value is its name. A tensor, number or list in its place becomes a constant."""

    def __init__(self, int8: bool) -> None:
        self._int8 = int8
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def input(self, dtype: torch.dtype, dimensions: int) -> str:
        kind = helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)
        name = f"input{len(self._inputs)}"
        self._inputs.append(helper.make_tensor_value_info(name, kind, [None] * dimensions))
        return name

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """A node with `count` outputs."""
        outputs = [f"value{len(self._nodes)}.{i}" for i in range(count)]
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        domain = "com.microsoft" if operator in _CONTRIBUTED else ""
        self._nodes.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
        return outputs

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(
            numpy_helper.from_array(torch.as_tensor(value).numpy(force=True), name)
        )
        return name

    def linear(self, x: str, *layers: Any, exact: bool = False) -> str:
        """The outputs of these linear layers, side by side. `exact` keeps them out of int8."""
        weight = torch.cat([layer.weight for layer in layers]).T
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        if exact or not self._int8:
            product = self("MatMul", x, weight)
            return product if bias is None else self("Add", product, bias)
        scale = weight.abs().amax(dim=0).clamp(min=1e-12) / _INT8_LIMIT
        rounded = (weight / scale).round().to(torch.int8)
        return self("DynamicQuantizeMatMul", x, rounded, scale, "", "" if bias is None else bias)

    def norm(self, x: str, module: Any) -> str:
        """A layer norm. A module without weights, or None, leaves `x` as it is."""
        if not hasattr(module, "weight"):
            return x
        return self("LayerNormalization", x, module.weight, module.bias, epsilon=module.eps)

    def compile(self, *outputs: str) -> Callable[..., list[Tensor]]:
        """A function from the inputs, in their order, to these outputs."""
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self._nodes, "student", self._inputs, results, self._constants)
        versions = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, ir_version=9, opset_imports=versions)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_mem_pattern = False  # It would plan anew for each shape.
        # Between calls, idle threads would take the cores from the other graphs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        names = [value.name for value in self._inputs]

        def run(*inputs: Tensor) -> list[Tensor]:
            feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
            return [torch.from_numpy(array) for array in session.run(outputs, feed)]

        return run
